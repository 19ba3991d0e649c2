"""From pictures to detections, and from detections to data sets."""
