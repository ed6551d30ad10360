"""The `spudsort-tools` command. Keras and TensorFlow are imported only when a subcommand needs them."""

import os

from spudsort.commands.common import VersionFlag, create_app
from spudsort_tools.commands import compare, dataset, skin
from spudsort_tools.commands.evaluate import evaluate_model
from spudsort_tools.commands.prune import prune_model
from spudsort_tools.commands.quantize import quantize_model
from spudsort_tools.commands.train import train_model

app = create_app("Build a validated int8 model from labelled photos: dataset check, train, quantize.")


@app.callback()
def _configure_environment(_version: VersionFlag = False) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # off by default on older CPUs, where it is also faster
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each data worker would otherwise start one thread per core


app.add_typer(dataset.app, name="dataset")
app.command("train")(train_model)
app.command("prune")(prune_model)
app.command("quantize")(quantize_model)
app.command("evaluate")(evaluate_model)
app.add_typer(compare.app, name="compare")
app.add_typer(skin.app, name="skin")

if __name__ == "__main__":
    app()
