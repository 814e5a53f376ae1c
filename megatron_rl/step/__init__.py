"""One rank's part of a step: the loss, the metrics, the reference and the teacher."""
