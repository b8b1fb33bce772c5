//! Finds out for how long a bdev has had its oldest request, without a list of requests.
//!
//! Each request is marked with the current one of two colours. The colours swap whenever all requests
//! of the old colour have completed, so any such request still in flight is older than the last swap.

use bdev::Request;

/// The bit of a tag that holds the colour.
pub(super) const COLOUR_BIT: u32 = 23;

#[derive(Debug, Default)]
pub(super) struct StallDetector {
    colour: usize,
    out: [usize; 2],
}

/// What a poll has shown.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Finding {
    NothingOut,
    /// Every request in flight was submitted since the last `Fresh` finding.
    Fresh,
    Unchanged,
}

impl StallDetector {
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
        let mut stalls = StallDetector::default();
        let slow = stalls.send(Request::new());
        assert_eq!(stalls.look(), Finding::Fresh);
        for _ in 0..3 {
            let quick = stalls.send(Request::new());
            assert_eq!(stalls.look(), Finding::Unchanged);
            stalls.take_back(quick.tag());
        }
        stalls.take_back(slow.tag());
        assert_eq!(stalls.look(), Finding::NothingOut);
    }
}
