//! Files as people really have them, and files that trade places.
