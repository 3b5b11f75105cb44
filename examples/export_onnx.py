"""Export a model to ONNX for one image size, and check it.

python export_onnx.py WEIGHTS FILE.onnx WIDTH HEIGHT
"""

import sys

import onnxruntime
import torch

import candle_cli

weights, file, width, height = sys.argv[1:]
model = torch.nn.Sequential(candle_cli.module(weights), torch.nn.Hardtanh(0, 1)).eval()
image = torch.rand(1, 3, int(height), int(width))
names = {"input_names": ["image"], "output_names": ["restored"]}
torch.onnx.export(model, (image,), file, external_data=False, verbose=False, **names)

(exported,) = onnxruntime.InferenceSession(file).run(None, {"image": image.numpy()})
with torch.no_grad():
    torch.testing.assert_close(torch.from_numpy(exported), model(image), atol=1e-3, rtol=0)
print(f"Wrote {file}, which gives the same result as PyTorch")
