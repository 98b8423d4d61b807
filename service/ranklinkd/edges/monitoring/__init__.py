"""What operators watch: health, probes, metrics, the log and systemd."""
