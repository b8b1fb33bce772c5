//! The system calls that a request becomes, as a state machine with no I/O of its own.

use std::io;

use crate::{IoError, Op, Request};

/// One system call of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Reads or writes some of what is left.
    Transfer,
    PunchHole,
    ZeroRange,
    /// Writes zeros over some of what is left.
    WriteZeros,
    DiscardBlocks,
    Sync,
}

/// How far a request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Progress {
    pub(super) step: Step,
    /// The bytes that earlier calls have moved.
    pub(super) moved: u64,
}

/// What follows a system call.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Then {
    Call(Progress),
    Finish(Result<(), IoError>),
}

impl Progress {
    pub(super) fn start(op: Op, is_device: bool) -> Self {
        let step = match op {
            Op::Read | Op::Write => Step::Transfer,
            Op::Flush => Step::Sync,
            Op::Discard { .. } if is_device => Step::DiscardBlocks,
            Op::Discard { .. } | Op::WriteZeroes { unmap: true, .. } => Step::PunchHole,
            Op::WriteZeroes { unmap: false, .. } => Step::ZeroRange,
        };
        Self { step, moved: 0 }
    }

    /// Whether this call makes data durable, so that its failure may have lost other writes too.
    pub(super) fn syncs(self, request: &Request) -> bool {
        let durable_write = request.op() == Op::Write && request.is_durable();
        self.step == Step::Sync || durable_write
    }

    #[inline]
    pub(super) fn after(self, request: &Request, outcome: io::Result<usize>) -> Then {
        let then = |step| Then::Call(Self { step, ..self });
        // A write carries its own durability; nothing else that changes the file can.
        let conclude = || match request.op() {
            Op::Discard { .. } | Op::WriteZeroes { .. } if request.is_durable() => then(Step::Sync),
            _ => Then::Finish(Ok(())),
        };
        match (self.step, outcome) {
            (Step::Transfer, Ok(0)) if request.op() == Op::Read => {
                Then::Finish(Err(IoError::Truncated))
            }
            (Step::Transfer | Step::WriteZeros, Ok(0)) => Then::Finish(Err(IoError::NoSpace)),
            (Step::Transfer | Step::WriteZeros, Ok(count)) => match self.moved + count as u64 {
                moved if moved < request.size() => Then::Call(Self { moved, ..self }),
                _ => conclude(),
            },
            (Step::Sync, Ok(_)) => Then::Finish(Ok(())),
            (_, Ok(_)) => conclude(),
            (_, Err(error)) if error.kind() == io::ErrorKind::Interrupted => Then::Call(self),
            (Step::PunchHole | Step::ZeroRange | Step::DiscardBlocks, Err(error))
                if is_unsupported(&error) =>
            {
                match (request.op(), self.step) {
                    (Op::Discard { .. }, _) => Then::Finish(Ok(())),
                    (_, Step::PunchHole) => then(Step::ZeroRange),
                    _ => then(Step::WriteZeros),
                }
            }
            (_, Err(error)) => Then::Finish(Err(error.into())),
        }
    }
}

/// A block device says `EINVAL` to a range that is not whole blocks of its own.
fn is_unsupported(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EINVAL))
}

#[cfg(test)]
mod tests {
    use guest_mem::Scatter;

    use super::*;

    /// The calls made, and the result, when the kernel answers with these counts or `-errno`s.
    fn trace(op: Op, durable: bool, answers: &[i32]) -> (Vec<(Step, u64)>, Result<(), IoError>) {
        let mut request = Request::new();
        *request.data_mut() = Scatter::allocate(4096).unwrap();
        request.prepare(op, 0);
        request.set_durable(durable);
        let (mut progress, mut calls) = (Progress::start(op, false), Vec::new());
        for &answer in answers {
            calls.push((progress.step, progress.moved));
            let outcome =
                usize::try_from(answer).map_err(|_| io::Error::from_raw_os_error(-answer));
            match progress.after(&request, outcome) {
                Then::Call(next) => progress = next,
                Then::Finish(result) => return (calls, result),
            }
        }
        panic!("unfinished after {calls:?}");
    }

    #[test]
    fn a_short_or_interrupted_transfer_goes_on_where_it_stopped() {
        let calls = [0, 1000, 1000, 4095].map(|moved| (Step::Transfer, moved)).to_vec();
        for op in [Op::Read, Op::Write] {
            assert_eq!(trace(op, false, &[1000, -libc::EINTR, 3095, 1]), (calls.clone(), Ok(())));
        }
    }

    #[test]
    fn a_transfer_that_cannot_go_on_says_why() {
        assert_eq!(trace(Op::Read, false, &[512, 0]).1, Err(IoError::Truncated));
        assert_eq!(trace(Op::Write, false, &[512, -libc::ENOSPC]).1, Err(IoError::NoSpace));
        assert_eq!(trace(Op::Write, false, &[-libc::EDQUOT]).1, Err(IoError::NoSpace));
        assert_eq!(trace(Op::Read, false, &[-libc::EINVAL]).1, Err(IoError::Os(libc::EINVAL)));
    }

    #[test]
    fn zeroing_falls_back_to_writing_and_a_durable_one_ends_in_a_sync() {
        let (op, no) = (Op::WriteZeroes { len: 1024, unmap: true }, -libc::EOPNOTSUPP);
        let calls = vec![
            (Step::PunchHole, 0),
            (Step::ZeroRange, 0),
            (Step::WriteZeros, 0),
            (Step::WriteZeros, 512),
            (Step::Sync, 512),
        ];
        assert_eq!(trace(op, true, &[no, no, 512, 512, 0]), (calls, Ok(())));
    }

    #[test]
    fn a_discard_that_the_filesystem_lacks_succeeds() {
        let traced = trace(Op::Discard { len: 512 }, false, &[-libc::EOPNOTSUPP]);
        assert_eq!(traced, (vec![(Step::PunchHole, 0)], Ok(())));
    }
}
