"""From files or a frame to pairs. `formats` opens a `Source`, and `read` takes its columns."""
