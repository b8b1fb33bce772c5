//! Bounds-checked access to memory shared with a guest.
