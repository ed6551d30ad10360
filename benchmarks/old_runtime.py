"""Run every built-in network in tflite-runtime 2.14, which needs a separate environment with Python 3.11 or earlier.

pip install tflite-runtime==2.14.0 'numpy<2' && python benchmarks/old_runtime.py
"""

from pathlib import Path

from tflite_runtime.interpreter import Interpreter

for path in sorted((Path(__file__).parents[1] / "models/spudsort_models").glob("*/*.tflite")):
    interpreter = Interpreter(str(path))
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], (1, 128, 128, 3))
    interpreter.allocate_tensors()
    interpreter.invoke()
    output_shapes = [interpreter.get_tensor(output["index"]).shape for output in interpreter.get_output_details()]
    print(path.parent.name, path.name, output_shapes)
