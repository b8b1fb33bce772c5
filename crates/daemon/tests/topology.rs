//! Topologies and their files, with every kind that the daemon has.

use std::path::Path;

use daemon::registry;
use engine::topology::file::TopologyFile;
use engine::topology::settings::Settings;
use engine::topology::spec::Spec;
use engine::topology::{Topology, rules};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value as Json, json};

fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

/// Reads `toml` as if it were a file in `/vm`.
fn topology(toml: &str) -> Topology {
    Topology::read(&registry(), &toml::from_str(toml).unwrap(), Some(Path::new("/vm"))).unwrap()
}

/// Small stacks with no cycle and no missing base, alike enough that two often share resources.
fn any_topology() -> impl Strategy<Value = Topology> {
    const NAMES: [&str; 5] = ["m", "z z", "a.\"b\"", "é", "0"];
    let bdevs = prop::collection::vec((0..4_u8, 1..3_usize), 1..=NAMES.len());
    let blks = prop::collection::vec((0..2_usize, prop::option::of(Just("0660"))), 0..3);
    (bdevs, blks, prop::option::of(Just("busy"))).prop_map(|(bdevs, blks, poll)| {
        let mut json = json!({ "poll": poll });
        for (n, &(kind, amount)) in bdevs.iter().enumerate() {
            json["bdev"][NAMES[n]] = match kind {
                0 => json!({ "kind": "file", "path": format!("/{n}"), "direct": amount == 1 }),
                2.. if n > 0 => json!({ "kind": "split", "base": NAMES[n.saturating_sub(amount)] }),
                _ => json!({ "kind": "ram", "size": amount * 4096 }),
            };
        }
        for (n, (bdev, mode)) in blks.into_iter().enumerate() {
            let (bdev, socket) = (NAMES[bdev % bdevs.len()], format!("/{n}.sock"));
            json["blk"][NAMES[n]] = json!({ "bdev": bdev, "socket": socket, "socket_mode": mode });
        }
        Topology::read(&registry(), &json, None).unwrap()
    })
}

#[test]
fn spelling_out_a_default_changes_nothing() {
    assert_eq!(
        topology("version = 1\nbdev.a = { kind = 'RAM', size = '1 MiB', block_size = 512 }"),
        topology("bdev.a = { kind = 'ram', size = 1048576 }"),
    );
}

#[test]
fn every_key_of_the_first_format_is_read_and_written_unchanged() {
    let golden: Json = serde_json::from_str(include_str!("every-key-v1.json")).unwrap();
    let written = Topology::read(&registry(), &golden, None).unwrap().write();
    assert!(written == golden, "{written}");
}

#[test]
fn every_mistake_is_found_in_one_pass() {
    let json = serde_json::json!({
        "pol": "busy",
        "bdev": {
            "a": { "kind": "rma" },
            "b": { "kind": "ram", "size": "x", "block_size": 1 },
        },
    });
    let problems = Topology::read(&registry(), &json, None).unwrap_err();
    let places: Vec<_> = problems.into_iter().map(|problem| problem.place.join(".")).collect();
    assert_eq!(places, ["pol", "bdev.a.kind", "bdev.b.size", "bdev.b.block_size"]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn what_is_written_reads_back_the_same(topology in any_topology()) {
        prop_assert_eq!(Topology::read(&registry(), &topology.write(), None), Ok(topology));
    }
}

#[test]
fn every_key_has_a_type_and_a_description() {
    let registry = registry();
    let kinds = registry.entries().iter().flat_map(|entry| entry.kinds.iter());
    for key in kinds.flat_map(|kind| (kind.keys)()).chain(Settings::keys()) {
        assert!(!key.help.trim().is_empty() && (key.schema)().is_object(), "{}", key.name);
    }
}

fn parse(text: impl AsRef<[u8]>) -> Result<Topology, String> {
    let file = TopologyFile::parse(Path::new("t"), text.as_ref(), |json| {
        Topology::read(&registry(), json, Some(Path::new("/vm")))
    });
    file.map(|file| file.topology).map_err(|error| error.to_string())
}

#[test]
fn json_with_comments_and_trailing_commas_means_what_toml_does() {
    let json = r#"// one disk
        { "bdev": { "a": { "kind": "Ram", "size": 1e6, "block_size": null, }, }, }"#;
    assert_eq!(parse(json), Ok(topology("bdev.a = { kind = 'ram', size = '1MB' }")));
}

#[test]
fn an_octal_number_keeps_its_digits() {
    let blk = |mode| parse(format!("blk.a = {{ bdev = 'a', socket = 's', socket_mode = {mode} }}"));
    assert_eq!(blk("0o660").unwrap(), blk("'0660'").unwrap());
}

#[test]
fn an_unquoted_serial_is_refused_or_kept_as_written() {
    let blk = |serial: &str| parse(format!("[blk.a]\nbdev = 'a'\nsocket = 's'\nserial = {serial}"));
    for number in ["1.10", "12e3", "2024_001", "0x10", "123", "true"] {
        assert!(blk(number).unwrap_err().ends_with("put it in quotes"), "{number}");
    }
    for other in ["0o1_7", "+1_0.5", "2024-01-01 10:00:00"] {
        assert_eq!(blk(other).unwrap(), blk(&format!("'{other}'")).unwrap());
    }
}

#[test]
fn a_byte_order_mark_names_the_encoding_and_nothing_else_is_guessed() {
    let text = "bdev.'é\u{fffd}' = { kind = 'ram', size = '1M' }\r\n";
    let marked = format!("\u{feff}{text}");
    let utf16 =
        |text: &str, order: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(order));
    let [little, big] = [u16::to_le_bytes, u16::to_be_bytes].map(|order| utf16(&marked, order));
    for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
        assert_eq!(parse(bytes), Ok(topology(text)));
    }
    let unmarked = parse(utf16("poll = 'busy'", u16::to_le_bytes)).unwrap_err();
    assert!(unmarked.starts_with("t:1: this line is not valid text"));
}

#[test]
fn text_in_another_encoding_is_refused_with_its_line_unless_it_is_a_comment() {
    assert_eq!(parse(b"# caf\xe9\n"), Ok(Topology::default()));
    let refusal = parse(b"# caf\xe9\npoll = 'caf\xe9'").unwrap_err();
    assert!(refusal.starts_with("t:2: this line is not valid text; save the file as UTF-8"));
    assert!(parse("# old Mac\rpoll = 'busy'\r").unwrap_err().ends_with("LF or CRLF line ends"));
}

#[test]
fn a_mistake_gets_its_line_its_cause_and_a_remedy() {
    for (text, line, words) in [
        ("[bdev.a]\nkind = 'ram'\nsize = 256M", 3, "put the value in quotes"),
        ("\n[bdev.a]\nkind = 'ram'", 2, "\"size\" is missing; give a size"),
        ("[bdev.a]\nkind = 'nul'", 2, "did you mean \"null\"?"),
        ("\n\n[bdevs.a]", 3, "did you mean \"bdev\"?"),
        ("\n[[bdev]]\nkind = 'ram'", 2, "[bdev.NAME]"),
        ("\n[bdev]\nkind = 'ram'", 2, "[bdev.NAME]"),
        ("```toml\npoll = 'busy'\n```", 1, "Markdown fence"),
        ("poll = “busy”", 1, "curly quotes"),
        ("poll = 'busy'\npoll = 'busy'", 2, "duplicate key"),
        ("\nversion = 2\nfuture = true", 2, "newer"),
        ("{\"poll\": \"busy\",\n\"poll\": \"busy\"}", 2, "duplicate key \"poll\""),
        ("{\"poll\": \"busy\",\n\n\"coers\": [1]}", 3, "did you mean \"cores\"?"),
        ("{\n\"poll\" \"busy\"}", 2, "not valid JSON"),
        ("[bdev.vm1.root]\nkind = 'ram'", 1, "write [bdev.\"vm1.root\"]"),
        ("\n[blk.a.b.c]\nbdev = 'a'", 2, "write [blk.\"a.b.c\"]"),
        ("[bdev.a]\nkind = 'ram'\nsize = '1M'\ncores = [1]", 4, "above the first table"),
        ("[blk.a]\nbdev = 'a'\nsocket = 's'\nmode = '0660'", 4, "use socket_mode"),
        ("[blk.a]\nsocket_mode = 0660", 2, "socket_mode = \"0660\""),
        ("{\"bdev\": {\"a\": {\n\"kind\": null}}}", 2, "in quotes"),
        ("[blk.a]\nsocket = 's'\nbdev = 1.10", 3, "put it in quotes"),
        ("[blk.a]\nbdev = 'a'\nsocket = 1_0", 3, "put it in quotes"),
        ("[{}]", 1, "one JSON object"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.starts_with(&format!("t:{line}: ")) && error.contains(words), "{error}");
        assert_eq!(error.lines().count(), 1, "{error}");
    }
}

#[test]
fn deep_nesting_is_refused_in_every_form() {
    for depth in [20, 100_000] {
        let (open, close) = ("[".repeat(depth), "]".repeat(depth));
        for text in [
            format!("a = {open}{close}"),
            format!("{{\"a\": {open}{close}}}"),
            format!("{}a = 1", "a.".repeat(depth)),
            format!("[{}a]", "a.".repeat(depth)),
        ] {
            assert!(parse(text).unwrap_err().starts_with("t:1: "));
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_printed_topology_reads_back_in_either_syntax(topology in any_topology()) {
        let json = topology.write();
        prop_assert_eq!(parse(toml::to_string(&json).unwrap()), Ok(topology.clone()));
        prop_assert_eq!(parse(json.to_string()), Ok(topology));
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_line(
        topology in any_topology(),
        as_json: bool,
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let json = topology.write();
        let text = if as_json { format!("{json:#}") } else { toml::to_string(&json).unwrap() };
        let mut bytes = text.into_bytes();
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        match parse(bytes) {
            Ok(topology) => drop(rules::check(&registry(), &topology)),
            Err(error) => for line in error.lines() {
                let number = line.split(':').nth(1).unwrap_or_default();
                prop_assert!(number.parse::<u32>().is_ok() && !line.contains(char::is_control));
            },
        }
    }
}
