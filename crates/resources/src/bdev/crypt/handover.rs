//! Passing a volume key to the next daemon. It goes in a pipe, so that no buffer of a message holds
//! a copy.

use std::io::{self, Read, Write};

use engine::HandoverState;
use engine::topology::Problem;
use rustix::pipe::{SpliceFlags, tee};
use zeroize::Zeroizing;

/// A key of this size fits any pipe.
const MAX_KEY: usize = 512;

fn problem(error: io::Error) -> Problem {
    Problem::new(format_args!("cannot pass the key on: {error}"), "raise the limit on open files")
}

pub(super) fn save_key(key: &[u8]) -> Result<HandoverState, Problem> {
    let (reader, mut writer) = io::pipe().map_err(problem)?;
    writer.write_all(key).map_err(problem)?;
    HandoverState::of([reader])
}

/// The key stays in its pipe, since the old daemon needs it again if the upgrade fails.
pub(super) fn restore_key(state: &HandoverState) -> Result<Option<Zeroizing<Vec<u8>>>, Problem> {
    let Some(pipe) = state.fds.first() else { return Ok(None) };
    crate::key_file::guard_secrets();
    let (mut reader, writer) = io::pipe().map_err(problem)?;
    tee(pipe, writer, MAX_KEY, SpliceFlags::NONBLOCK).map_err(|errno| problem(errno.into()))?;
    let mut key = Zeroizing::new(vec![0; MAX_KEY]);
    let len = reader.read(&mut key).map_err(problem)?;
    key.truncate(len);
    Ok(Some(key))
}
