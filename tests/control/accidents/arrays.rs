//! Members that fail, rot, age or are replaced.
