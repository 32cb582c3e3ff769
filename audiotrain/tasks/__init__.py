"""All that differs between music and speech. Settings and models name their task, and other code calls its methods.

`check` must start without torch, so a task imports the model's code in the methods that use it.
"""

from audiotrain.tasks.aligned_speech import AlignedSpeech
from audiotrain.tasks.base import Task
from audiotrain.tasks.music import Music
from audiotrain.tasks.parler import Parler
from audiotrain.tasks.speech import Speech

_ALL: tuple[Task, ...] = (Music(), Speech(), AlignedSpeech(), Parler())
TASKS = {task.name: task for task in _ALL}

__all__ = ["TASKS", "Task"]
