"""Synthetic training pairs: a white-lit scene, relit with random coloured lamps.

1. `captures` finds the source images, or `render` makes a scene from meshes.
2. `scenes`, `staging` and `painting` turn a source into a `Scene`, which can be lit in any colour.
3. `scenes.photograph` lights it with random `lamps`, and `camera` makes the 8-bit image.

Training does this for each sample. `synth` and `render.renderer` write the pairs to disk.
"""
