//! Finds out for how long a bdev has been sitting on a request, without a list of them.
//!
//! Requests go down in one of two colours. The colour changes whenever the other has all come back,
//! so while some of the other are out, they are older than the last change.

use bdev::Request;

/// The bit of a tag that holds the colour.
pub(super) const COLOUR_BIT: u32 = 23;

#[derive(Debug, Default)]
pub(super) struct Overdue {
    colour: usize,
    out: [usize; 2],
}

/// What a poll has shown.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Finding {
    NothingOut,
    /// All that is out went down since the last such finding.
    Fresh,
    Unchanged,
}

impl Overdue {
    #[inline(always)]
    pub(super) fn send(&mut self, mut request: Request) -> Request {
        self.out[self.colour & 1] += 1;
        request.set_tag(request.tag() | (self.colour as u64) << COLOUR_BIT);
        request
    }

    #[inline(always)]
    pub(super) fn take_back(&mut self, tag: u64) {
        self.out[usize::from(tag >> COLOUR_BIT & 1 == 1)] -= 1;
    }

    #[inline(always)]
    pub(super) fn look(&mut self) -> Finding {
        if self.out == [0; 2] {
            Finding::NothingOut
        } else if self.out[!self.colour & 1] == 0 {
            self.colour ^= 1;
            Finding::Fresh
        } else {
            Finding::Unchanged
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_request_that_stays_out_is_not_hidden_by_others_that_come_back() {
        let mut overdue = Overdue::default();
        let slow = overdue.send(Request::new());
        assert_eq!(overdue.look(), Finding::Fresh);
        for _ in 0..3 {
            let quick = overdue.send(Request::new());
            assert_eq!(overdue.look(), Finding::Unchanged);
            overdue.take_back(quick.tag());
        }
        overdue.take_back(slow.tag());
        assert_eq!(overdue.look(), Finding::NothingOut);
    }
}
