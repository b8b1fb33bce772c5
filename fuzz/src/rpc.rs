//! Any bytes to a JSON-RPC server with small limits, whole and in pieces.
//!
//! Each reply is a line of JSON-RPC, and how the bytes are cut up changes none of them.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rpc::{Error, Handler, Limits, Params};
use serde_json::Value;
use tokio::task;

use crate::front_end::listen;
use crate::input::Input;

struct Echo;

impl Handler for Echo {
    async fn call(&self, method: &str, params: Params) -> Result<Value, Error> {
        if method == "echo" { params.parse() } else { Err(Error::method_not_found(method)) }
    }
}

fn replies(bytes: &[u8], piece: usize) -> String {
    let (_folder, path, listener) = listen();
    let mut socket = UnixStream::connect(path).unwrap();
    socket.set_nonblocking(true).unwrap();
    let client = async {
        let mut replies = Vec::new();
        let mut is_over = |socket: &mut UnixStream| {
            !socket
                .read_to_end(&mut replies)
                .is_err_and(|e| e.kind() == std::io::ErrorKind::WouldBlock)
        };
        // These calls fail once the server has hung up, as it may.
        for piece in bytes.chunks(piece) {
            let _ = socket.write_all(piece);
            task::yield_now().await;
        }
        let _ = socket.shutdown(Shutdown::Write);
        while !is_over(&mut socket) {
            task::yield_now().await;
        }
        String::from_utf8(replies).unwrap()
    };
    let limits = Limits::default().nesting(8).batch(4).stall(Duration::from_secs(3600));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(rpc::serve(listener, Echo, limits, client)).unwrap()
}

pub(crate) fn run(mut input: Input<'_>) {
    let pieces = 1 + usize::from(input.byte() % 32);
    let bytes = input.take(4096);
    let whole = replies(bytes, usize::MAX);
    for line in whole.lines() {
        let reply: Value = serde_json::from_str(line).unwrap();
        for reply in reply.as_array().map_or(std::slice::from_ref(&reply), Vec::as_slice) {
            assert!(reply["jsonrpc"] == "2.0" && reply.get("id").is_some());
            assert_ne!(reply.get("result").is_some(), reply.get("error").is_some());
        }
    }
    assert_eq!(replies(bytes, 1 + bytes.len() / pieces), whole);
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let call =
        r#"{"jsonrpc":"2.0","id":1,"method":"echo","params":{"a":["\"}\u00e9",-1.5e3,null]}}"#;
    let batch = format!(r#"[{call},{{"jsonrpc":"2.0","method":"x"}},7] {call}"#);
    [call, &batch].map(|text| [&[9], text.as_bytes()].concat()).into()
}
