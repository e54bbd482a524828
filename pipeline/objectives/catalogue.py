"""Every objective by name, with what a model must have to use it."""

OBJECTIVES = {
    "mlm": "word states from an encoder that also sees the video",
    "mfm_ce": "frames quantised into visual words",
    "mfm_regression": "a state for each frame",
    "mfm_nce": "a state for each frame",
    "intra_mfm": "a state for each frame",
    "inter_mfm": "a momentum key network and its queue of frames",
    "mtm": "frames projected into the space of the word table",
    "lr": "states from an encoder that sees text and video together",
    "mam": "a stream of labelled actions",
    "mom": "a stream of detected regions",
    "match": "a state from an encoder that sees text and video together",
    "align": "a state from an encoder that sees text and video together",
    "mil_nce": "an embedding of the text and one of the video, made apart",
    "span": "a query encoder and a timeline of frame states",
    "hinge": "a query encoder and a timeline of frame states",
    "constrained_attention": "one sequence that holds frames and a window of timed captions",
    "audio_nce": "an audio encoder",
    "dual_vsa": "a momentum key network and its queues",
    "som": "a first state from an encoder that sees text and video together",
    "fom": "a state for each frame",
}
