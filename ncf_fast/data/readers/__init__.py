"""From files or a frame to pairs. `formats` opens a `Input`, and `read` takes its columns."""
