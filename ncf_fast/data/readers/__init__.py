"""From files or a frame to pairs. `formats` opens an `Input`, and `read` takes its columns."""
