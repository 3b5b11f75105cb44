"""Guessing pairs, splits and scenes from file names. No other package guesses them.

Take this folder:

    Train/IN_CR/10/10_14_IN.png
    Train/GT/10_GT.png

1. `names` parses each path with the words in `vocabulary`. `Train` is a split. `IN_CR` and `_IN`
   give the role "input", and `GT` gives the role "truth" (ground truth). What remains of the file
   names are their keys, `10_14` and `10`.

2. `partners` looks for each input's ground truth. It tries, in this order:

   - the same key: `0_in` and `0_gt`;
   - the same name without role words: `low007` and `normal007`;
   - the name without its last words: `10_14` becomes `10`, which finds `10_GT.png` above;
   - the name of the input's folder: `input/hall/1.png` and `gt/hall.png`.

   A pair never crosses scene folders, so `hall/2.png` does not take `kitchen/2.png`. Two equally
   good candidates are an error. The order of the files is never used.

3. `layout.guess_pairs` applies steps 1 and 2 to a whole data set, and lists what is left over.

4. `groups` gives each pair its split (here "train") and its scene (here "10").

A word is *certain* if it always gives a role, like `gt`. It is *likely* if it could also name a
scene, like `low` or `clean`. A likely word gives a role only next to another role.

Where the names leave a doubt, `evidence` looks at a few images: is `indoor` in `indoor_7` a scene
or a category?

A run and a prepared folder store their split, so a change to these rules does not affect them.
"""
