//! Random requests of every kind and shape, many at once, compared with a model in memory.

use std::collections::HashMap;
use std::ops::Range;

use bdev::{Info, Op, Request};
use fastrand::Rng;
use guest_mem::{GuestAddr, Mapping, MemoryMap, Region, Scatter};

use crate::user::bytes_of;
use crate::{Keeps, User};

const SPAN: usize = 8 << 20;
const REQUESTS: u64 = 600;
const POISON: u8 = 0xa5;

struct InFlight {
    op: Op,
    range: Range<usize>,
    /// The request's buffers and the gaps around them.
    arena: Scatter,
}

struct Model<'a> {
    user: &'a mut User,
    keeps: Keeps,
    /// The model covers the end of the device, from here on.
    base: u64,
    bytes: Vec<u8>,
    /// Ranges that were discarded and not read since, where each block is zeros or as it was.
    discarded: Vec<Range<usize>>,
    in_flight: HashMap<u64, InFlight>,
    block: usize,
    rng: Rng,
}

pub(crate) fn random_requests(user: &mut User, info: Info, keeps: Keeps, seed: u64) {
    assert!(info.size() >= SPAN as u64, "the suite needs a device of at least 8 MiB");
    let mut model = Model {
        user,
        keeps,
        base: info.size() - SPAN as u64,
        bytes: vec![0; SPAN],
        discarded: Vec::new(),
        in_flight: HashMap::new(),
        block: info.block_size().bytes() as usize,
        rng: Rng::with_seed(seed),
    };
    model.start(0, Op::Write, 0..SPAN);
    for tag in 1..REQUESTS {
        let most = [4096, 16 << 10, 16 << 10, 300 << 10, 3 << 20][model.rng.usize(..41) / 10];
        let len = model.rng.usize(1..=most / model.block) * model.block;
        let start = model.rng.usize(..=(SPAN - len) / model.block) * model.block;
        let op = match model.rng.u8(..20) {
            0 => Op::Flush,
            1 => Op::Discard { len: len as u64 },
            2 | 3 => Op::WriteZeroes { len: len as u64, unmap: model.rng.bool() },
            4..12 => Op::Write,
            _ => Op::Read,
        };
        model.start(tag, op, start..start + len);
        model.read_back_discards();
    }
    model.start(REQUESTS, Op::Read, 0..SPAN);
    model.wait_while(|_| true);
}

impl Model<'_> {
    fn start(&mut self, tag: u64, op: Op, range: Range<usize>) {
        self.wait_while(|other| other.range.start < range.end && range.start < other.range.end);
        while self.in_flight.len() == User::DEPTH {
            self.reap();
        }
        let mut request = Request::new();
        let len = if matches!(op, Op::Read | Op::Write) { range.len() } else { 0 };
        let arena = self.scatter(len, request.data_mut());
        match op {
            Op::Write => {
                self.rng.fill(&mut self.bytes[range.clone()]);
                request.data().write(0, &self.bytes[range.clone()]).unwrap();
            }
            Op::WriteZeroes { .. } => self.bytes[range.clone()].fill(0),
            Op::Discard { .. } => self.discarded.push(range.clone()),
            _ => {}
        }
        request.prepare(op, self.base + range.start as u64);
        request.set_tag(tag);
        request.set_fua(self.rng.u8(..30) == 0);
        self.in_flight.insert(tag, InFlight { op, range, arena });
        self.user.submit(request);
    }

    /// Fills `list` with `len` bytes in one of several shapes, and returns the memory around them.
    fn scatter(&mut self, len: usize, list: &mut Scatter) -> Scatter {
        let (unit, pieces) = [(4096, 1), (512, 8), (1, 8), (1, 1500)][self.rng.usize(..31) / 10];
        let mut cuts: Vec<_> = (1..pieces).map(|_| self.rng.usize(..=len / unit) * unit).collect();
        cuts.extend([0, len]);
        cuts.sort_unstable();

        let size = len + (pieces + 1) * unit;
        let region = Region::new(GuestAddr(0), Mapping::anonymous(size).unwrap());
        let memory = MemoryMap::new().with(region).unwrap().lease();
        list.reset(&memory);
        for (nth, cut) in cuts.windows(2).enumerate() {
            list.push(GuestAddr((cut[0] + (nth + 1) * unit) as u64), cut[1] - cut[0]).unwrap();
        }
        let mut arena = Scatter::new();
        arena.reset(&memory);
        arena.push(GuestAddr(0), size).unwrap();
        arena.write(0, &vec![POISON; size]).unwrap();
        arena
    }

    /// Learns what each discarded block has become.
    fn read_back_discards(&mut self) {
        while let Some(range) = self.discarded.pop().filter(|_| self.keeps == Keeps::Data) {
            self.wait_while(|_| true);
            let now = self.user.read(self.base + range.start as u64, range.len()).unwrap();
            for (now, before) in
                now.chunks(self.block).zip(self.bytes[range].chunks_mut(self.block))
            {
                assert!(
                    now == before || now.iter().all(|&byte| byte == 0),
                    "a discard left garbage"
                );
                before.copy_from_slice(now);
            }
        }
    }

    fn wait_while(&mut self, blocks: impl Fn(&InFlight) -> bool) {
        while self.in_flight.values().any(&blocks) {
            self.reap();
        }
    }

    fn reap(&mut self) {
        for request in self.user.reap() {
            let InFlight { op, range, arena } = self
                .in_flight
                .remove(&request.tag())
                .expect("a request came back twice, or with another tag");
            let what = format!("{op:?} of {range:?}");
            assert_eq!(request.result(), Ok(()), "{what}");
            assert_eq!((request.op(), request.offset()), (op, self.base + range.start as u64));
            if op == Op::Write || op == Op::Read && self.keeps == Keeps::Data {
                assert!(bytes_of(request.data()) == self.bytes[range], "{what} has the wrong data");
            }
            request.data().write(0, &vec![POISON; request.data().len()]).unwrap();
            assert!(
                bytes_of(&arena) == vec![POISON; arena.len()],
                "{what} wrote outside its buffers"
            );
        }
    }
}
