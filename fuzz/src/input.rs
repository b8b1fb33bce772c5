//! Takes a fuzzer's bytes from the front, so that seeds are easy to write. Past the end are zeros.

pub(crate) struct Input<'a>(pub(crate) &'a [u8]);

impl<'a> Input<'a> {
    pub(crate) fn take(&mut self, len: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(len.min(self.0.len()));
        self.0 = rest;
        taken
    }

    pub(crate) fn array<const N: usize>(&mut self) -> [u8; N] {
        let (mut array, taken) = ([0; N], self.take(N));
        array[..taken.len()].copy_from_slice(taken);
        array
    }

    /// The next byte, unless the input is over.
    pub(crate) fn step(&mut self) -> Option<u8> {
        self.take(1).first().copied()
    }

    pub(crate) fn byte(&mut self) -> u8 {
        self.step().unwrap_or(0)
    }

    pub(crate) fn word(&mut self) -> u16 {
        u16::from_le_bytes(self.array())
    }

    /// A length of one byte, and that many more.
    pub(crate) fn piece(&mut self) -> &'a [u8] {
        let len = self.byte();
        self.take(len.into())
    }

    /// A ring's feature bits.
    pub(crate) fn layout(&mut self) -> u64 {
        let all = [driver::PACKED, driver::EVENT_IDX, driver::INDIRECT, driver::IN_ORDER];
        let choice = self.byte();
        (0..4).filter(|bit| choice >> bit & 1 == 1).map(|bit| all[bit]).sum()
    }
}

/// The input that [`Input::piece`] reads as `bytes`.
pub(crate) fn piece(bytes: &[u8]) -> Vec<u8> {
    [&[u8::try_from(bytes.len()).unwrap()], bytes].concat()
}
