"""Configure the peer model, YOLO26n under Ultralytics: offline, with no telemetry, and with a thread limit."""

import os
from pathlib import Path
from typing import Any

FRAME_SHAPE_PX = (320, 416)  # rows and columns: a 1280×960 frame, scaled to 416 pixels
SCENE_SHAPE_PX = (416, 416)
EXPORT_OPTIONS: dict[str, dict[str, object]] = {
    "OpenVINO int8": {"format": "openvino", "quantize": 8},
    "OpenVINO": {"format": "openvino"},
    "NCNN": {"format": "ncnn"},
    "ONNX Runtime": {"format": "onnx"},
    "LiteRT int8": {"format": "litert", "quantize": 8},
    "LiteRT": {"format": "litert"},
}


def import_yolo(work_directory: Path) -> Any:
    """Import Ultralytics with its settings stored in `work_directory`, and return its `YOLO` class."""
    settings_directory = work_directory.resolve() / "settings"
    (settings_directory / "Ultralytics").mkdir(parents=True, exist_ok=True)
    (settings_directory / "Ultralytics/Arial.ttf").touch()  # prevents a download of this font, which is not used
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(settings_directory))
    os.environ.update(CI="true", DO_NOT_TRACK="1")  # disables OpenVINO's and NNCF's telemetry
    import ultralytics

    ultralytics.settings.update(sync=False)
    return ultralytics.YOLO


def limit_threads(thread_count: int) -> None:
    """Limit each runtime to `thread_count` threads, as Ultralytics has no setting. OpenVINO uses the CPU affinity."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-thread_count:])
    import ncnn
    import onnxruntime
    import torch
    from ultralytics.nn.backends import litert

    torch.set_num_threads(thread_count)
    litert.NUM_THREADS = thread_count
    onnx_session_class = onnxruntime.InferenceSession
    ncnn_network_class = ncnn.Net

    def create_onnx_session(model: str, sess_options: Any = None, **kwargs: object) -> object:
        options = sess_options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        return onnx_session_class(model, options, **kwargs)

    def create_ncnn_network() -> object:
        network = ncnn_network_class()
        network.opt.num_threads = thread_count
        return network

    onnxruntime.InferenceSession = create_onnx_session
    ncnn.Net = create_ncnn_network
