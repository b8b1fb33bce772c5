//! The server as a peer sees it, byte for byte.

use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use rpc::{CallError, Client, Error, Handler, Limits, Params};
use serde_json::{Value, json};
use tokio::sync::Notify;

struct Methods {
    count: AtomicU64,
    entered: mpsc::Sender<()>,
    release: Arc<Notify>,
}

impl Handler for Methods {
    async fn call(&self, method: &str, params: Params) -> Result<Value, Error> {
        match method {
            "echo" => params.parse(),
            "count" => Ok((self.count.fetch_add(1, Ordering::Relaxed) + 1).into()),
            "fill" => params.parse().map(|[bytes]: [usize; 1]| "x".repeat(bytes).into()),
            "hold" => {
                self.entered.send(()).unwrap();
                self.release.notified().await;
                Ok(Value::Null)
            }
            _ => Err(Error::method_not_found(method)),
        }
    }
}

struct Server {
    path: PathBuf,
    entered: mpsc::Receiver<()>,
    release: Arc<Notify>,
    stop: Arc<Notify>,
    thread: JoinHandle<()>,
    _dir: tempfile::TempDir,
}

impl Server {
    fn start(limits: Limits) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("rpc.sock");
        let listener = UnixListener::bind(&path).unwrap();
        let (sender, entered) = mpsc::channel();
        let (release, stop) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
        let methods = Methods { count: 0.into(), entered: sender, release: release.clone() };
        let stopped = stop.clone();
        let thread = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let server = rpc::serve(listener, methods, limits, stopped.notified());
            runtime.unwrap().block_on(server).unwrap();
        });
        Self { path, entered, release, stop, thread, _dir: dir }
    }

    fn send(&self, text: &str) -> Peer {
        let mut peer = Peer(BufReader::new(UnixStream::connect(&self.path).unwrap()));
        peer.send(text);
        peer
    }

    fn client(&self) -> Client {
        Client::connect(&self.path).unwrap()
    }

    /// A peer whose call is in progress until `release` is notified.
    fn held(&self) -> Peer {
        let peer = self.send(r#"{"jsonrpc":"2.0","method":"hold","id":1}"#);
        self.entered.recv().unwrap();
        peer
    }
}

struct Peer(BufReader<UnixStream>);

impl Peer {
    fn send(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
    }

    /// The next line, or nothing once the server has hung up.
    fn line(&mut self) -> String {
        let mut line = String::new();
        let _ = self.0.read_line(&mut line);
        line
    }

    fn reply(&mut self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }
}

fn refusal(result: Result<Value, CallError>) -> i32 {
    match result {
        Err(CallError::Refused(error)) => error.code(),
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[test]
fn a_multi_line_request_without_a_terminator_gets_a_one_line_reply() {
    let server = Server::start(Limits::default());
    let mut peer =
        server.send("{\n  \"jsonrpc\": \"2.0\",\n  \"method\": \"echo\",\n \"id\": 1\n}");
    assert_eq!(peer.line(), "{\"jsonrpc\":\"2.0\",\"id\":1,\"result\":{}}\n");
}

#[test]
fn ids_come_back_exactly_as_sent() {
    let server = Server::start(Limits::default());
    for id in ["null", "\"a\"", "-1", "1.50", "123456789012345678901234567890"] {
        let line = server.send(&format!(r#"{{"jsonrpc":"2.0","method":"echo","id":{id}}}"#)).line();
        assert!(line.contains(&format!(r#""id":{id},"result""#)), "{line}");
    }
}

#[test]
fn notifications_are_carried_out_and_never_answered() {
    let server = Server::start(Limits::default());
    let mut peer = server.send(
        r#"{"jsonrpc":"2.0","method":"count"}{"jsonrpc":"2.0","method":"absent"}
           [{"jsonrpc":"2.0","method":"count"}]{"jsonrpc":"2.0","method":"count","id":9}"#,
    );
    assert_eq!(peer.reply(), json!({"jsonrpc": "2.0", "id": 9, "result": 3}));
}

#[test]
fn a_batch_answers_each_call_and_each_invalid_member() {
    let server = Server::start(Limits::default());
    let batch = r#"[{"jsonrpc":"2.0","method":"count"}, 1,
                    {"jsonrpc":"2.0","method":"count","id":"b"}]"#;
    let replies = server.send(batch).reply();
    assert_eq!(replies.as_array().unwrap().len(), 2);
    assert_eq!(replies[0]["error"]["code"], Error::INVALID_REQUEST);
    assert_eq!(replies[1], json!({"jsonrpc": "2.0", "id": "b", "result": 2}));
}

#[test]
fn bad_requests_get_the_standard_codes_and_keep_the_connection() {
    let server = Server::start(Limits::default().batch(2));
    let mut peer = server.send("");
    for (request, code, id) in [
        (r#"{"jsonrpc":,}"#, Error::PARSE, None),
        ("[]", Error::INVALID_REQUEST, None),
        ("42\n", Error::INVALID_REQUEST, None),
        ("[1,2,3]", Error::LIMIT, None),
        (r#"{"method":"echo","id":1}"#, Error::INVALID_REQUEST, Some(1)),
        (r#"{"jsonrpc":"2.0","method":1}"#, Error::INVALID_REQUEST, None),
        (r#"{"jsonrpc":"2.0","method":"echo","id":[]}"#, Error::INVALID_REQUEST, None),
        (r#"{"jsonrpc":"2.0","method":"echo","params":1,"id":2}"#, Error::INVALID_REQUEST, Some(2)),
        (r#"{"jsonrpc":"2.0","method":"absent","id":3}"#, Error::METHOD_NOT_FOUND, Some(3)),
        (r#"{"jsonrpc":"2.0","method":"fill","id":4}"#, Error::INVALID_PARAMS, Some(4)),
    ] {
        peer.send(request);
        let reply = peer.reply();
        assert_eq!(
            (&reply["error"]["code"], &reply["id"]),
            (&json!(code), &json!(id)),
            "{request}"
        );
    }
}

#[test]
fn a_request_cut_short_by_the_end_of_the_stream_is_a_parse_error() {
    let server = Server::start(Limits::default());
    let mut peer = server.send(r#"{"jsonrpc":"2.0","#);
    peer.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(peer.reply()["error"]["code"], Error::PARSE);
}

#[test]
fn a_peer_past_a_limit_is_told_which_and_disconnected() {
    let server = Server::start(Limits::default().stall(Duration::from_millis(200)));
    for (request, cause) in [("[".repeat(33), "32 levels"), ("{".into(), "unfinished")] {
        let mut peer = server.send(&request);
        assert!(peer.line().contains(cause));
        assert_eq!(peer.line(), "");
    }
}

#[test]
fn the_client_learns_why_an_oversized_call_was_refused() {
    let server = Server::start(Limits::default().message_bytes(1000));
    assert_eq!(refusal(server.client().call("echo", ["x".repeat(2 << 20)])), Error::LIMIT);
}

#[test]
fn stuck_peers_and_slow_calls_hold_up_no_one_else() {
    let server = Server::start(Limits::default().stall(Duration::MAX));
    let _half_sent = server.send(r#"{"jsonrpc""#);
    let _not_reading =
        server.send(r#"{"jsonrpc":"2.0","method":"fill","params":[9000000],"id":1}"#);
    let _slow = server.held();
    assert_eq!(server.client().call::<u64>("count", ()).unwrap(), 1);
}

#[test]
fn a_newcomer_displaces_the_longest_idle_peer_but_never_a_call() {
    let server = Server::start(Limits::default().connections(2));
    let _first = server.held();
    let mut idle = server.send("");
    let _second = server.held();
    assert_eq!(idle.line(), "");
    assert_eq!(refusal(server.client().call("count", ())), Error::LIMIT);
}

#[test]
fn shutdown_answers_the_call_in_progress_and_waits_for_no_idle_peer() {
    let server = Server::start(Limits::default());
    let mut idle = server.send("");
    let mut calling = server.held();
    server.stop.notify_one();
    assert_eq!(idle.line(), "");
    server.release.notify_one();
    assert_eq!(calling.reply(), json!({"jsonrpc": "2.0", "id": 1, "result": null}));
    server.thread.join().unwrap();
}

#[test]
fn a_late_reply_is_not_taken_for_the_next_calls() {
    let server = Server::start(Limits::default());
    let mut client = server.client();
    client.set_timeout(Some(Duration::from_millis(10))).unwrap();
    assert!(matches!(client.call::<Value>("hold", ()), Err(CallError::TimedOut)));
    client.set_timeout(None).unwrap();
    server.release.notify_one();
    assert!(matches!(client.call::<Value>("count", ()), Err(CallError::WrongId)));
}
