//! Linux's dm-crypt reads what we wrote, and we read what it wrote.

use rig::blk::{Checker, Options, pattern};
use rig::guest::Qemu;
use rig::{Cryptsetup, Daemon};

use crate::{BINARY, Ring, guest};

/// A new volume on a base of twice this size has this much data.
const LEN: usize = 512 << 10;
const XTS: &str = "aes-xts-plain64";
const CBC: &str = "aes-cbc-essiv:sha256";

/// One disk, as each side is told of it.
struct Case {
    name: String,
    keys: String,
    arguments: String,
}

fn plain(nth: usize, cipher: &str, bits: u32, sector: u32, large: bool, skip: u64) -> Case {
    let flag = if large { "--iv-large-sectors" } else { "" };
    Case {
        name: format!("plain{nth}"),
        keys: format!(
            "key_file = 'key{bits}', cipher = '{cipher}', sector_size = {sector}, \
             iv_large_sectors = {large}, iv_offset = {skip}"
        ),
        arguments: format!(
            "--type plain -d /key{bits} -s {bits} -c {cipher} --sector-size {sector} -p {skip} {flag}"
        ),
    }
}

fn cases(cryptsetup: &Cryptsetup) -> Vec<Case> {
    let mut cases = vec![
        plain(0, XTS, 512, 512, false, 0),
        plain(1, XTS, 256, 4096, false, 0),
        plain(2, XTS, 512, 4096, true, 1 << 40),
        plain(3, CBC, 256, 512, false, 3),
        plain(4, CBC, 128, 4096, false, 0),
        plain(5, CBC, 256, 4096, true, 0),
    ];
    let argon2 = "--pbkdf argon2id --pbkdf-force-iterations 4 --pbkdf-memory 64 --pbkdf-parallel 1";
    for (nth, (cipher, sector, kdf, keys)) in [
        (XTS, 4096, argon2, "key_file = 'phrase'"),
        (CBC, 512, Cryptsetup::PBKDF2, "passphrase_file = 'line'"),
    ]
    .into_iter()
    .enumerate()
    {
        let name = format!("luks{nth}");
        let options = format!("-d phrase -c {cipher} --sector-size {sector} {kdf}");
        cryptsetup.format(&name, LEN, &options).unwrap();
        // With no key file, cryptsetup takes a line from its input.
        cases.push(Case { name, keys: format!("format = 'luks2', {keys}"), arguments: "".into() });
    }
    // These two are blank, and the daemon makes their volumes.
    for (nth, keys) in ["", &format!(", cipher = '{CBC}', sector_size = 4096")].iter().enumerate() {
        let keys = format!("format = 'luks2', key_file = 'key512'{keys}");
        cases.push(Case { name: format!("made{nth}"), keys, arguments: "-d /key512".into() });
    }
    cases
}

/// Serves each image through our encryption, or else as it is.
fn topology(cases: &[Case], decrypts: bool) -> String {
    let disk = |Case { name, keys, .. }: &Case| {
        let top = if decrypts { format!("'crypt', {keys}") } else { "'split'".into() };
        format!(
            "bdev.{name}-image = {{ kind = 'file', path = '{name}' }}
             bdev.{name} = {{ base = '{name}-image', kind = {top} }}
             blk.{name} = {{ bdev = '{name}', socket = '{name}.sock' }}\n"
        )
    };
    cases.iter().map(disk).collect()
}

#[test]
fn dm_crypt_reads_what_we_wrote_and_we_read_what_it_wrote() {
    let Some(qemu) = rig::require(Qemu::system()) else { return };
    let Some(mut guest) = guest(&qemu, Ring::Split, &["cryptsetup"]) else { return };
    let mut daemon = Daemon::new(BINARY).unwrap();
    let secrets = [128, 256, 512].map(|bits| (format!("key{bits}"), pattern(9, 0..bits / 8)));
    let phrases =
        [("phrase".into(), b"open sesame".into()), ("line".into(), b"open sesame\n".into())];
    for (name, secret) in secrets.into_iter().chain(phrases) {
        std::fs::write(daemon.path(&name), &secret).unwrap();
        guest.file(&name, secret);
    }
    let cases = cases(&Cryptsetup::new(daemon.dir()).unwrap());
    for Case { name, .. } in &cases {
        if !daemon.path(name).exists() {
            let len = if name.starts_with("made") { 2 * LEN } else { LEN };
            std::fs::write(daemon.path(name), vec![0; len]).unwrap();
        }
        guest.disk(name, &daemon.path(format!("{name}.sock")), &[], &[]);
    }
    daemon.run("").unwrap();
    let serve = |decrypts| {
        std::fs::write(daemon.topology_file(), topology(&cases, decrypts)).unwrap();
        daemon.cli(["apply", "topology.toml", "--force"]).unwrap();
    };
    let connect = |Case { name, .. }: &Case| {
        Checker::connect(&daemon.path(format!("{name}.sock")), Options::default()).unwrap()
    };

    serve(true);
    cases.iter().for_each(|case| connect(case).fill(1).unwrap());

    serve(false);
    let list: String = cases.iter().map(|c| format!("{} {}\n", c.name, c.arguments)).collect();
    guest.modules(&["dm-crypt", "xts", "cbc", "ecb", "essiv"]).file("cases", list);
    guest.file("ours", pattern(1, 0..LEN)).file("theirs", pattern(2, 0..LEN));
    let output = guest.run(include_str!("scripts/dm_crypt.sh")).unwrap();
    assert_eq!(output.matches("exchanged").count(), cases.len(), "{output}");

    serve(true);
    for case in &cases {
        connect(case).check(2).unwrap_or_else(|error| panic!("{}: {error:#}", case.name));
    }
}
