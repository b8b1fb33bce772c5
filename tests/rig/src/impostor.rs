//! A stand-in for the new daemon of an upgrade, which fails at a chosen step.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::Daemon;

/// A first answer that the old daemon accepts.
pub const HELLO: &str = r#"{"hello":{"version":"9","protocols":[2,3]}}"#;

/// A program that gives these answers on the wire, and then ends.
pub fn impostor(daemon: &Daemon, answers: &[&str]) -> PathBuf {
    let framed = answers.iter().flat_map(|json| {
        let len = u32::try_from(json.len()).unwrap().to_ne_bytes();
        [b"VHTU", &len[..], &[0; 8], json.as_bytes()].concat()
    });
    fs::write(daemon.path("answers"), framed.collect::<Vec<_>>()).unwrap();
    let path = daemon.path("impostor");
    // It listens until it has been sent a stack or told of the pause, or has no more to say.
    let listen = if answers.len() > 1 { "grep -qaz postscripts" } else { "" };
    fs::write(&path, format!("#!/bin/sh\ncat answers >&0\n{listen}\nexit 3\n")).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).unwrap();
    path
}
