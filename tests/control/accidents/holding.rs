//! Trouble that passes is waited out.
