"""What the command's exit status means. Any other status but 0 is a crash or a timeout, and worth a restart."""

from pipeline.distributed.signals import STOPPED_STATUS

MISTAKE = 2
GAVE_UP = 3
"""Storage failed, too many steps were not finite, or `doctor`, `check` or `compare` found failures."""
OUTAGE = 69
"""A store stayed away for too long. This is EX_UNAVAILABLE, and the launchers start the job again."""
STOPPED = STOPPED_STATUS
"""A signal stopped the job after a checkpoint. This is EX_TEMPFAIL: the same command continues the run."""
INTERRUPTED = 130
