//! The system calls that a request becomes, as a state machine with no I/O of its own.

use std::io;

use crate::{IoError, Op, Request};

/// One system call of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Asks whether the file was cut short, before the request's own first step.
    CheckLength,
    /// Reads or writes some of what is left.
    Transfer,
    PunchHole,
    ZeroRange,
    /// Writes zeros over some of what is left.
    WriteZeros,
    DiscardBlocks,
}

/// How far a request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Progress {
    pub(super) step: Step,
    /// The bytes that earlier calls have moved.
    pub(super) moved: u64,
    /// Whether the calls are made on a thread, since the ring has said to try again.
    pub(super) is_blocking: bool,
}

/// What follows a system call that did not fail the request.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum NextStep {
    Call(Progress),
    /// The change is made, and has to be made durable.
    Sync,
    Finish,
}

impl Progress {
    /// For any operation but a flush, which makes no call of its own.
    pub(super) fn start(op: Op, is_device: bool) -> Self {
        let step = match op {
            Op::Discard { .. } if is_device => Step::DiscardBlocks,
            Op::Discard { .. } | Op::WriteZeroes { unmap: true, .. } => Step::PunchHole,
            Op::WriteZeroes { unmap: false, .. } => Step::ZeroRange,
            Op::Read | Op::Write | Op::Flush => Step::Transfer,
        };
        Self { step, moved: 0, is_blocking: false }
    }

    #[inline]
    pub(super) fn after(
        self,
        request: &Request,
        outcome: io::Result<usize>,
    ) -> Result<NextStep, IoError> {
        let then = |step| NextStep::Call(Self { step, ..self });
        let is_read = request.op() == Op::Read;
        let conclusion =
            if request.is_fua() && !is_read { NextStep::Sync } else { NextStep::Finish };
        Ok(match (self.step, outcome) {
            (Step::CheckLength, Ok(0)) => NextStep::Call(Self::start(request.op(), false)),
            (Step::CheckLength, Ok(_)) => return Err(IoError::Truncated),
            (Step::Transfer, Ok(0)) if is_read => return Err(IoError::Truncated),
            (Step::Transfer | Step::WriteZeros, Ok(0)) => return Err(IoError::NoSpace),
            (Step::Transfer | Step::WriteZeros, Ok(count)) => match self.moved + count as u64 {
                moved if moved < request.size() => NextStep::Call(Self { moved, ..self }),
                _ => conclusion,
            },
            (_, Ok(_)) => conclusion,
            (_, Err(error)) if may_succeed_on_a_thread(&error) => {
                // A thread gives such an error only after it has tried for a while.
                if self.is_blocking {
                    return Err(IoError::Unavailable);
                }
                NextStep::Call(Self { is_blocking: true, ..self })
            }
            (Step::PunchHole | Step::ZeroRange | Step::DiscardBlocks, Err(error))
                if is_unsupported(&error) =>
            {
                match (request.op(), self.step) {
                    (Op::Discard { .. }, _) => NextStep::Finish,
                    (_, Step::PunchHole) => then(Step::ZeroRange),
                    _ => then(Step::WriteZeros),
                }
            }
            (_, Err(error)) => return Err(error.into()),
        })
    }
}

/// io_uring cancels a transfer that would block if the kernel cannot start a worker for it.
pub(super) fn may_succeed_on_a_thread(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::ECANCELED))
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
    fn trace(
        op: Op,
        durable: bool,
        answers: &[i32],
    ) -> (Vec<(Step, u64)>, Result<NextStep, IoError>) {
        let mut request = Request::new();
        *request.data_mut() = Scatter::allocate(4096).unwrap();
        request.prepare(op, 0);
        request.set_fua(durable);
        let (mut progress, mut calls) = (Progress::start(op, false), Vec::new());
        for &answer in answers {
            calls.push((progress.step, progress.moved));
            let outcome =
                usize::try_from(answer).map_err(|_| io::Error::from_raw_os_error(-answer));
            match progress.after(&request, outcome) {
                Ok(NextStep::Call(next)) => progress = next,
                end => return (calls, end),
            }
        }
        panic!("unfinished after {calls:?}");
    }

    #[test]
    fn a_short_or_interrupted_transfer_goes_on_where_it_stopped() {
        let calls = [0, 1000, 1000, 4095].map(|moved| (Step::Transfer, moved)).to_vec();
        for op in [Op::Read, Op::Write] {
            assert_eq!(
                trace(op, false, &[1000, -libc::EINTR, 3095, 1]),
                (calls.clone(), Ok(NextStep::Finish))
            );
        }
    }

    #[test]
    fn a_transfer_that_is_to_be_tried_again_moves_to_a_thread_and_never_fails_for_good() {
        assert_eq!(trace(Op::Write, false, &[-libc::EAGAIN, 4096]).1, Ok(NextStep::Finish));
        assert_eq!(trace(Op::Write, false, &[-libc::ECANCELED, 4096]).1, Ok(NextStep::Finish));
        assert_eq!(trace(Op::Read, false, &[-libc::EAGAIN; 2]).1, Err(IoError::Unavailable));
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
        ];
        assert_eq!(trace(op, true, &[no, no, 512, 512]), (calls, Ok(NextStep::Sync)));
    }

    #[test]
    fn a_durable_write_ends_in_a_sync_and_a_read_does_not() {
        assert_eq!(trace(Op::Write, true, &[4096]).1, Ok(NextStep::Sync));
        assert_eq!(trace(Op::Read, true, &[4096]).1, Ok(NextStep::Finish));
    }

    #[test]
    fn a_discard_that_the_filesystem_lacks_succeeds() {
        let traced = trace(Op::Discard { len: 512 }, false, &[-libc::EOPNOTSUPP]);
        assert_eq!(traced, (vec![(Step::PunchHole, 0)], Ok(NextStep::Finish)));
    }
}
