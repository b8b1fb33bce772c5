//! What a front end makes of a request that has failed.

use bdev::{IoError, Op, Request};

/// Whether a request that has failed in a drain can be tried again. A sync that may have lost data
/// cannot: the second might succeed, and hide that.
pub fn can_repeat(request: &Request) -> bool {
    let is_sync = request.op() == Op::Flush || request.op() != Op::Read && request.is_fua();
    !is_sync || request.result().is_err_and(|it| it.is_transient() || it == IoError::Locked)
}

/// Describes a failed request for the log.
#[cold]
pub fn failure(request: &Request, error: IoError) -> String {
    let what = match request.op() {
        Op::Flush => return format!("a flush failed: {error}"),
        Op::Read => "reading",
        Op::Write => "writing",
        Op::Discard { .. } => "discarding",
        _ => "zeroing",
    };
    format!("{what} {} bytes at {} failed: {error}", request.size(), request.offset())
}
