//! Only a command that names a resource destroys its data.
