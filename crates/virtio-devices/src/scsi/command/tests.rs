//! Commands against a disk that is only numbers.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const GEOMETRY: Geometry = Geometry { size: 1 << 30, shift: 9 };
const BLOCKS: u32 = 1 << 21;

fn cdb(bytes: &[u8]) -> Cdb {
    let mut cdb = Cdb([0; 16]);
    cdb.0[..bytes.len()].copy_from_slice(bytes);
    cdb
}

fn ten(opcode: u8, flags: u8, lba: u32, length: u16) -> Vec<u8> {
    [&[opcode, flags][..], &lba.to_be_bytes(), &[0], &length.to_be_bytes()].concat()
}

fn sixteen(opcode: u8, flags: u8, lba: u64, length: u32) -> Vec<u8> {
    [&[opcode, flags][..], &lba.to_be_bytes(), &length.to_be_bytes()].concat()
}

/// Plans a command on a disk whose first MiB is a hole.
fn on(geometry: Geometry, state: &mut State, bytes: &[u8], out: &[u8]) -> Result<Action, Sense> {
    let extent = |offset| if offset < 1 << 20 { (true, (1 << 20) - offset) } else { (false, !0) };
    let disk = Disk { geometry, serial: "disk", granule: 4096, write_cache: true, extent: &extent };
    let out = DataOut { len: out.len(), start: &out[..out.len().min(MAX_PARAMETERS)] };
    plan(&cdb(bytes), out, Some(&disk), state, || vec![0, 300])
}

fn run(state: &mut State, bytes: &[u8], out: &[u8]) -> Result<Action, Sense> {
    on(GEOMETRY, state, bytes, out)
}

fn reply(state: &mut State, bytes: &[u8]) -> Vec<u8> {
    match run(state, bytes, &[]) {
        Ok(Action::Reply(data)) => data,
        other => panic!("{other:?}"),
    }
}

fn work(state: &mut State, bytes: &[u8], out: &[u8]) -> Result<Work, Sense> {
    run(state, bytes, out).map(|action| match action {
        Action::Work(work, _) => work,
        Action::Reply(_) => panic!("no work"),
    })
}

fn select(state: &mut State, pages: &[u8]) -> Result<Action, Sense> {
    let list = [&[0; 4], pages].concat();
    run(state, &[op::MODE_SELECT_6, 0x10, 0, 0, length(list.len())], &list)
}

fn page(state: &mut State, code: u8) -> Vec<u8> {
    reply(state, &[op::MODE_SENSE_6, 0x08, code, 0, 255])[4..].into()
}

#[test]
fn every_length_of_read_and_write_names_the_same_blocks() {
    for (short, kind) in [(op::READ_6, Kind::Read), (op::WRITE_6, Kind::Write)] {
        let twelve = [short + 0xa0, 0, 0, 1, 2, 3, 0, 0, 1, 0];
        let long = [ten(short + 0x20, 0, 0x10203, 256), sixteen(short + 0x80, 0, 0x10203, 256)];
        for bytes in [&[short, 1, 2, 3, 0][..], &twelve, &long[0], &long[1]] {
            let expected =
                Work { kind, bytes: 0x10203 << 9..0x10303 << 9, durable: true, data: 256 << 9 };
            assert_eq!(work(&mut State::default(), bytes, &[]), Ok(expected));
        }
    }
}

#[test]
fn writes_are_cached_only_once_the_driver_knows_of_the_cache() {
    let mut state = State::default();
    let durable = |state: &mut State, flags| {
        work(state, &ten(op::WRITE_10, flags, 0, 1), &[]).unwrap().durable
    };
    // Neither of these replies reaches the bit.
    reply(&mut state, &[op::MODE_SENSE_6, 0, 0x3f, 0, 4]);
    reply(&mut state, &[op::MODE_SENSE_6, 0x08, 8, 0, 6]);
    assert!(durable(&mut state, 0));
    let mut caching = page(&mut state, 8);
    assert_eq!((caching[2], durable(&mut state, 0), durable(&mut state, 8)), (4, false, true));
    let forced = work(&mut state, &ten(op::READ_10, 8, 0, 1), &[]).unwrap();
    assert_eq!(forced.kind, Kind::FlushAndRead);

    caching[2] = 0;
    let Ok(Action::Work(Work { kind: Kind::Flush, .. }, _)) = select(&mut state, &caching) else {
        panic!("the cache must be flushed when it is switched off");
    };
    assert!(durable(&mut state, 0));
    assert_eq!([8, 0x48, 0x88].map(|code| page(&mut state, code)[2]), [0, 4, 4]);
}

#[test]
fn a_mode_select_with_one_bad_field_changes_nothing() {
    let mut state = State::default();
    let (mut control, mut caching) = (page(&mut state, 0x0a), page(&mut state, 8));
    let before = state;
    (control[4], caching[3]) = (8, 1);
    let both = [&control[..], &caching].concat();
    assert_eq!(select(&mut state, &both), Err(Sense::in_parameters(4 + 12 + 3)));
    assert_eq!(select(&mut state, &control[..11]), Err(Sense::PARAMETER_LIST_LENGTH));
    assert_eq!(state, before);

    select(&mut state, &control).unwrap();
    assert_eq!(work(&mut state, &ten(op::WRITE_10, 0, 0, 1), &[]), Err(Sense::SOFTWARE_PROTECTED));
    assert_eq!(reply(&mut state, &[op::MODE_SENSE_6, 0, 0x3f, 0, 4])[2], 0x90);
}

#[test]
fn attentions_come_once_each_in_order_and_spare_inquiry() {
    let mut state = State(Flag::CapacityChanged as u16 | Flag::UnitReset as u16);
    reply(&mut state, &[op::INQUIRY, 0, 0, 0, 36]);
    assert_eq!(run(&mut state, &[0xff], &[]), Err(Sense::UNIT_RESET));
    assert_eq!(reply(&mut state, &[op::REQUEST_SENSE, 1, 0, 0, 8]), [0x72, 6, 0x2a, 9, 0, 0, 0, 0]);
    assert_eq!(run(&mut state, &[op::TEST_UNIT_READY], &[]), Ok(Action::GOOD));
}

#[test]
fn a_stopped_disk_refuses_its_medium_until_it_is_started() {
    let mut state = State::default();
    assert_eq!(work(&mut state, &[op::START_STOP_UNIT], &[]).unwrap().kind, Kind::Flush);
    for bytes in [vec![op::TEST_UNIT_READY], ten(op::READ_10, 0, 0, 1)] {
        assert_eq!(run(&mut state, &bytes, &[]), Err(Sense::STOPPED));
    }
    reply(&mut state, &[op::START_STOP_UNIT, 0, 0, 0, 1]);
    reply(&mut state, &[op::TEST_UNIT_READY]);
}

#[test]
fn sense_data_points_at_the_cause_in_both_formats() {
    let fixed = [0xf0, 0, 0xe, 0, 0, 1, 2, 10, 0, 0, 0, 0, 0x1d, 0, 0, 0, 0, 0];
    assert_eq!(Sense::miscompare(258).encode(false), fixed);
    let descriptors = [0x72, 5, 0x24, 0, 0, 0, 0, 8, 2, 6, 0, 0, 0xc0, 0, 7, 0];
    assert_eq!(Sense::in_cdb(7).encode(true), descriptors);
}

#[test]
fn the_identity_never_changes() {
    assert_eq!(wwn("a"), 0x3f63_dc4c_8601_ec8c);
    let page = reply(&mut State::default(), &[op::INQUIRY, 1, 0x83, 0, 255]);
    let name = wwn("disk").to_be_bytes();
    assert_eq!(
        page,
        [&b"\0\x83\0\x1c\x02\x01\0\x0cVHOST   disk\x01\x03\0\x08"[..], &name].concat()
    );
}

#[test]
fn a_disk_of_over_two_tebibytes_sends_drivers_to_the_long_capacity() {
    let capacity = |bytes: &[u8]| {
        on(Geometry { size: 1 << 42, shift: 9 }, &mut State::default(), bytes, &[]).unwrap()
    };
    assert_eq!(capacity(&[op::READ_CAPACITY_10]), Action::Reply(vec![!0, !0, !0, !0, 0, 0, 2, 0]));
    let long = capacity(&sixteen(op::SERVICE_ACTION_IN, op::READ_CAPACITY_16, 0, 8));
    assert_eq!(long, Action::Reply(((1_u64 << 33) - 1).to_be_bytes().into()));
}

#[test]
fn lba_status_tells_holes_from_data() {
    let bytes = sixteen(op::SERVICE_ACTION_IN, op::GET_LBA_STATUS, 48, 4096);
    let words = [36, 0, 0, 48, 2000, 1 << 24, 0, 2048, BLOCKS - 2048, 0];
    assert_eq!(reply(&mut State::default(), &bytes), words.map(u32::to_be_bytes).concat());
}

#[test]
fn an_unmap_with_one_bad_range_unmaps_nothing() {
    let unmap = |ranges: &[[u32; 2]]| {
        let mut list = vec![0; 8];
        list.extend(
            ranges.iter().flat_map(|&[lba, n]| [0, lba, n, 0].map(u32::to_be_bytes).concat()),
        );
        let len: u16 = length(list.len());
        list[2..4].copy_from_slice(&(len - 8).to_be_bytes());
        run(&mut State::default(), &ten(op::UNMAP, 0, 0, len), &list)
    };
    let work = Work { kind: Kind::Unmap, bytes: 512..5120, durable: true, data: 40 };
    assert_eq!(unmap(&[[8, 2], [1, 1]]), Ok(Action::Work(work, vec![4096..5120, 512..1024])));
    assert_eq!(unmap(&[[0, 1], [BLOCKS, 1]]), Err(Sense::OUT_OF_RANGE));
    assert_eq!(unmap(&[[0, 1 << 20], [0, 1]]), Err(Sense::in_parameters(2)));
    assert_eq!(unmap(&[[0, 1]; 257]), Err(Sense::in_parameters(2)));
}

#[test]
fn exactly_the_reported_commands_are_known() {
    let all = reply(&mut State::default(), &[op::MAINTENANCE_IN, 0x0c, 0, 0, 0, 0, 0, 0, 9, 0]);
    for opcode in 0..=u8::MAX {
        let is_known = run(&mut State::default(), &[opcode], &[]) != Err(Sense::INVALID_OPCODE);
        assert_eq!(all[4..].chunks(8).any(|entry| entry[0] == opcode), is_known, "{opcode:#x}");
    }
}

#[test]
fn a_command_without_service_actions_is_not_reported_to_have_one() {
    let support = |options, action| {
        let bytes = [op::MAINTENANCE_IN, 0x0c, options, op::READ_10, 0, action, 0, 0, 0, 4];
        reply(&mut State::default(), &bytes)[1]
    };
    assert_eq!([support(1, 5), support(3, 0), support(3, 5)], [3, 3, 1]);
}

/// Mostly small numbers and known codes, or nearly nothing would get past the first check.
fn likely_bytes(len: impl Into<prop::collection::SizeRange>) -> impl Strategy<Value = Vec<u8>> {
    let codes = prop::sample::select(&[1, 2, 8, 10, 12, 16, 18, 0x1c, 0x3f, 0x83, 0xb0, 0xff][..]);
    prop::collection::vec(prop_oneof![8 => Just(0), 3 => codes, 1 => any::<u8>()], len)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(300)
    })]

    #[test]
    fn no_command_panics_escapes_the_disk_or_changes_a_protected_one(
        mut bytes in likely_bytes(16),
        list in likely_bytes(0..64),
        len in prop::sample::select(&[0, 24, 64, 512, 1024, 4096, 8192][..]),
        flags in 0..32_u16,
        size in prop::sample::select(&[4096, 1 << 30, u64::MAX << 12][..]),
        shift in prop::sample::select(&[9, 12][..]),
    ) {
        let mut out = list;
        out.resize(len, 0);
        for opcode in 0..=u8::MAX {
            bytes[0] = opcode;
            let mut state = State(flags);
            match on(Geometry { size, shift }, &mut state, &bytes, &out) {
                Ok(Action::Work(work, ranges)) => {
                    for range in ranges.iter().chain([&work.bytes]) {
                        prop_assert!(range.start <= range.end && range.end <= size);
                        prop_assert_eq!((range.start | range.end) % (1 << shift), 0);
                    }
                    let only_looks =
                        work.kind.reads() || matches!(work.kind, Kind::Flush | Kind::Verify(_));
                    prop_assert!(only_looks || State(flags).check_writable().is_ok());
                }
                Ok(Action::Reply(data)) => prop_assert!(data.len() <= 2048),
                Err(sense) => prop_assert!([true, false].iter().all(|&d| sense.encode(d).len() <= 20)),
            }
            prop_assert_eq!(state.has(Flag::ReadOnly), State(flags).has(Flag::ReadOnly));
            let out = DataOut { len, start: &[] };
            let absent = plan(&cdb(&bytes), out, None, &mut State::default(), Vec::new);
            prop_assert!(!matches!(absent, Ok(Action::Work(..))));
        }
    }

    #[test]
    fn a_damaged_mode_list_is_taken_whole_or_not_at_all(
        damage in prop::collection::vec((0..80_usize, any::<u8>()), 0..3),
        len in 0..=80_u16,
    ) {
        let mut state = State::default();
        let mut list = reply(&mut state, &[op::MODE_SENSE_10, 0x10, 0x3f, 0, 0, 0, 0, 1, 0]);
        let (before, is_intact) = (state, damage.is_empty());
        damage.into_iter().for_each(|(at, byte)| list[at] = byte);
        for len in [len, 80] {
            let was = state;
            let result = run(&mut state, &ten(op::MODE_SELECT_10, 0x10, 0, len), &list);
            prop_assert!(result.is_ok() || state == was && !(is_intact && len == 80));
        }
        prop_assert!(!is_intact || state == before);
    }
}
