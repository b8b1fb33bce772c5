//! The documented outside, compared with the files in `expected/`: help, the schema, RPC methods,
//! reports, errors and metrics.
//!
//! After a change that is meant, rewrite the files and read their diff:
//! `UPDATE_GOLDEN=1 cargo test --test control golden`. What a release has may not go away.

mod interface;
mod mask;
mod reports;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{env, fs};

use rig::Daemon;
use serde_json::{Value, json};

/// Compares outputs with their files, and on `finish` fails with all that differ.
#[derive(Default)]
struct Golden {
    differences: Vec<String>,
}

impl Golden {
    fn compare(&mut self, name: &str, found: &str) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/control/golden");
        let path = folder.join("expected").join(name);
        if env::var_os("UPDATE_GOLDEN").is_some() {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            return fs::write(path, found).unwrap();
        }
        let expected = fs::read_to_string(path).unwrap_or_default();
        if expected != found {
            let same = expected.lines().zip(found.lines()).take_while(|(a, b)| a == b).count();
            let [expected, found] =
                [&*expected, found].map(|text| Vec::from_iter(text.lines().skip(same).take(3)));
            let line = same + 1;
            self.differences.push(format!("{name}:{line}: expected {expected:#?}, not {found:#?}"));
        }
    }

    #[track_caller]
    fn finish(self) {
        let list = self.differences.join("\n");
        assert!(list.is_empty(), "{list}\nIf that is meant, run again with UPDATE_GOLDEN=1.");
    }
}

/// The daemon's whole reply to one call.
fn call(daemon: &Daemon, method: &str, params: Value) -> Value {
    let mut stream = UnixStream::connect(daemon.control_socket()).unwrap();
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
    stream.write_all(call.to_string().as_bytes()).unwrap();
    serde_json::from_str(&BufReader::new(stream).lines().next().unwrap().unwrap()).unwrap()
}
