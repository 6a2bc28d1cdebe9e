"""Replays the communication of a training job: AICB's workloads, and context-parallel traffic.

Reading, writing and dry runs do not import torch.
"""

from dtensor_cp.replay._calibration import calibrate
from dtensor_cp.replay._record import Recording, record
from dtensor_cp.replay._replay import replay
from dtensor_cp.replay._result import Result
from dtensor_cp.replay._row import Row
from dtensor_cp.replay._timeline import Measurement
from dtensor_cp.replay._workload import Workload

__all__ = ["Measurement", "Recording", "Result", "Row", "Workload", "calibrate", "record", "replay"]
