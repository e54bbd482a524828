"""Reading and writing video and audio. `av` and `decord` are imported on first use."""

from datamodules.media.audio import SOUND_EXTENSIONS, read_audio, sound_seconds
from datamodules.media.decoding.decoders import DECODERS, DEFAULT_DECODER, open_video, probe
from datamodules.media.encoding import Encoding, transcode, write_video
from datamodules.media.picture import PICTURE_EXTENSIONS, Picture
from datamodules.media.video import Video, VideoInfo

__all__ = [
    "DECODERS",
    "DEFAULT_DECODER",
    "PICTURE_EXTENSIONS",
    "SOUND_EXTENSIONS",
    "Encoding",
    "Picture",
    "Video",
    "VideoInfo",
    "open_video",
    "probe",
    "read_audio",
    "sound_seconds",
    "transcode",
    "write_video",
]
