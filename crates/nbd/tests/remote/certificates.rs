//! Certificates as people make them for QEMU, on which both of our ends must agree with QEMU's.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};

use nbd::{ClientTls, Export, Server, ServerTls, Trust};
use rig::remote::free_port;
use rig::{Process, WAIT_TIMEOUT, wait_until};

use crate::patient;
use crate::server::ram;

/// Shell functions that make `NAME-key.pem` and `NAME-cert.pem`.
///
/// - `gnu NAME ISSUER TEMPLATE [KEY OPTIONS]` uses certtool, with commas between the lines.
/// - `ssl NAME ISSUER CN EXTENSIONS [OPTIONS]` uses OpenSSL.
/// - `usual NAME…` makes those of the authority, the server and the client in the plainest way.
const TOOLS: &str = r#"
set -e
gnu() {
    name=$1 issuer=$2; echo "$3" | tr , '\n' > info; shift 3
    certtool --generate-privkey ${*:---ecdsa} > $name-key.pem
    how="--generate-certificate --load-ca-certificate $issuer-cert.pem --load-ca-privkey $issuer-key.pem"
    [ $name = $issuer ] && how=--generate-self-signed
    certtool $how --load-privkey $name-key.pem --template info --outfile $name-cert.pem
}
ssl() {
    name=$1 issuer=$2 cn=$3; echo "$4" | tr ' ' '\n' > info; extensions=${4:+-extfile info}; shift 4
    [ -e $name-key.pem ] || openssl ecparam -genkey -name prime256v1 -out $name-key.pem
    how="-CA $issuer-cert.pem -CAkey $issuer-key.pem"
    [ $name = $issuer ] && how="-signkey $name-key.pem"
    openssl req -new -key $name-key.pem -subj /CN=$cn |
        openssl x509 -req $how $extensions "$@" > $name-cert.pem
}
CA=basicConstraints=critical,CA:TRUE
usual() { for it; do case $it in ca) ssl ca ca ca $CA;; *) ssl $it ca localhost "";; esac; done; }
revoke() {
    printf 'crl_next_update=9\ncrl_number=1\n' > info
    certtool --generate-crl --load-ca-privkey ca-key.pem --load-ca-certificate ca-cert.pem \
        --load-certificate $1-cert.pem --template info > ca-crl.pem
}
manual() {
    gnu ca ca 'cn=Org,ca,cert_signing_key' "$@"
    gnu server ca 'organization=Org,cn=localhost,tls_www_server,encryption_key,signing_key' "$@"
    gnu client ca 'country=GB,cn=client,tls_www_client,encryption_key,signing_key' "$@"
}
"#;

struct Folder<'a>(&'a Path);

impl Folder<'_> {
    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.join(format!("{name}.pem"))).unwrap()
    }

    fn trust(&self) -> Trust {
        let trust = Trust::new(&self.read("ca-cert")).unwrap();
        match fs::read(self.0.join("ca-crl.pem")) {
            Ok(lists) => trust.revoking(&lists).unwrap(),
            Err(_) => trust,
        }
    }

    /// QEMU's judgement of its own certificate is off, so that the peer is the one to refuse it.
    fn object(&self, role: &str) -> String {
        format!(
            "--object=tls-creds-x509,id=tls,endpoint={role},dir={},sanity-check=off",
            self.0.display()
        )
    }

    fn our_client_gets_in(&self, port: u16, host: &str) -> bool {
        let (chain, key) = (self.read("client-cert"), self.read("client-key"));
        let tls = ClientTls::new(self.trust(), Some((&chain, &key))).unwrap();
        let uri = format!("nbds://127.0.0.1:{port}?tls-hostname={host}");
        patient().read_only(true).tls(tls).open(&uri.parse().unwrap()).is_ok()
    }

    fn qemus_client_gets_in(&self, port: u16, host: &str) -> bool {
        let server = format!("driver=nbd,host=127.0.0.1,port={port}");
        let image = format!("{server},tls-creds=tls,tls-hostname={host}");
        let mut command = Command::new("qemu-img");
        command.args(["info", &self.object("client"), "--image-opts", &image]);
        Process::stdout_of(command, WAIT_TIMEOUT).is_ok()
    }

    /// Whether each client gets in at each server: QEMU's at its own, and then the pairs with ours.
    fn outcomes(&self, host: &str) -> [bool; 4] {
        let (chain, key) = (self.read("server-cert"), self.read("server-key"));
        let tls = ServerTls::new(&chain, &key, Some(self.trust())).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let ours = listener.local_addr().unwrap().port();
        let _ours = Server::options().tls(tls).serve_tcp(listener, Export::new(ram())).unwrap();

        let (qemus, pid_file) = (free_port().unwrap(), self.0.join("pid"));
        let mut command = Command::new("qemu-nbd");
        command.args([&self.object("server"), "--tls-creds=tls", "-trfraw", "-e9", "-b127.0.0.1"]);
        command.arg(format!("-p{qemus}")).arg("--pid-file").arg(&pid_file).arg("null-co://");
        command.stderr(Stdio::null());
        let _qemus = Process::spawn(command).unwrap();
        wait_until("qemu-nbd", WAIT_TIMEOUT, || Ok(pid_file.exists().then_some(()))).unwrap();
        [
            self.qemus_client_gets_in(qemus, host),
            self.qemus_client_gets_in(ours, host),
            self.our_client_gets_in(qemus, host),
            self.our_client_gets_in(ours, host),
        ]
    }
}

/// Each case has the host that the client asks for, and a script that makes the files.
fn check(tool: &str, expected: [bool; 4], cases: &[(&str, &str)]) {
    let programs = [tool, "qemu-nbd"].map(rig::program);
    let Some(_) = rig::require(programs.into_iter().collect::<Result<Vec<_>, _>>()) else { return };
    let outcomes = |&(host, script): &(&str, &str)| {
        let (dir, mut shell) = (rig::tmpfs_dir().unwrap(), Command::new("sh"));
        shell.args(["-c", &format!("{TOOLS}{script}")]).current_dir(dir.path());
        Process::stdout_of(shell, WAIT_TIMEOUT).unwrap();
        Folder(dir.path()).outcomes(host)
    };
    let all = cases.iter().map(|case| (case, outcomes(case)));
    let wrong: Vec<_> = all.filter(|(_, outcomes)| *outcomes != expected).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn certtools_keys_and_revocation_lists_work() {
    let accepted = [
        ("localhost", "manual --rsa --bits 2048"),
        ("localhost", "manual --key-type rsa-pss --bits 2048"),
        ("localhost", "manual --ecdsa --curve secp384r1 --pkcs8 --password="),
        ("localhost", "manual --key-type ed25519; gnu other ca cn=other; revoke other"),
    ];
    check("certtool", [true; 4], &accepted);
    check("certtool", [false; 4], &[("localhost", "manual; revoke client")]);
    // QEMU's client reads no revocation list.
    check("certtool", [true, true, false, false], &[("localhost", "manual; revoke server")]);
}

#[test]
fn what_qemu_accepts_is_accepted() {
    let cases = [
        // These certificates are X.509 v1, and the keys come after their curve's parameters.
        ("LocalHost", "usual ca server client"),
        ("localhost", "ssl ca ca ca ''; usual server client"),
        (
            "localhost",
            "openssl genrsa -out ca-key.pem 2048; usual ca; ssl server ca localhost '' -text; usual client",
        ),
        ("127.0.0.1", "usual ca client; ssl server ca x subjectAltName=DNS:y,IP:127.0.0.1"),
        ("a.b.test", "usual ca client; ssl server ca x subjectAltName=DNS:*.b.test"),
        ("localhost", "usual ca client; ssl server ca localhost $CA"),
        ("localhost", "usual ca server; ssl client ca client extendedKeyUsage=serverAuth"),
        (
            "localhost",
            "usual ca; ssl mid ca mid $CA; for it in server client; do ssl $it mid localhost ''; cat mid-cert.pem >> $it-cert.pem; done",
        ),
        (
            "localhost",
            "usual ca server; ssl mid ca mid $CA; ssl client mid client ''; cat mid-cert.pem >> ca-cert.pem",
        ),
        (
            "a.test",
            "ssl ca ca ca \"$CA nameConstraints=permitted;DNS:test\"; ssl client ca c.test ''; ssl server ca a.test ''",
        ),
    ];
    check("openssl", [true; 4], &cases);
}

#[test]
fn what_is_not_validly_signed_or_is_for_another_host_is_refused() {
    let cases = [
        ("other", "usual ca server client"),
        ("localhost", "usual ca client; ssl server ca localhost subjectAltName=DNS:other"),
        ("localhost", "usual ca client; ssl server ca localhost subjectAltName=IP:192.0.2.1"),
        ("localhost", "usual ca client; ssl server ca localhost extendedKeyUsage=clientAuth"),
        ("127.0.0.1", "usual ca client; ssl server ca localhost subjectAltName=IP:192.0.2.1"),
        ("127.0.0.1", "usual ca client; ssl server ca 127.0.0.1 ''"),
        ("127.0.0.1", "usual ca client; ssl server ca x subjectAltName=DNS:127.0.0.1"),
        // The authority has the right name, and another key.
        ("localhost", "usual ca server; rm ca-key.pem; usual ca client"),
        ("localhost", "usual ca client; rm ca-key.pem; usual ca server"),
        ("localhost", "usual ca client; ssl server server localhost ''"),
        ("localhost", "usual ca client; ssl server ca localhost '' -days -1"),
        ("localhost", "usual ca client; ssl server ca localhost '' -sha1"),
        ("localhost", "usual ca client; ssl server ca localhost 1.2.3.4=critical,DER:0500"),
        ("localhost", "ssl ca ca ca $CA -days -1; usual server client"),
        // A client signs for a server, and then an authority goes beyond its limits.
        (
            "localhost",
            "usual ca; ssl client ca client ''; ssl server client localhost ''; cat client-cert.pem >> server-cert.pem",
        ),
        (
            "localhost",
            "ssl ca ca ca $CA,pathlen:0; usual client; ssl mid ca mid $CA; ssl server mid localhost ''; cat mid-cert.pem >> server-cert.pem",
        ),
        (
            "a.attest",
            "ssl ca ca ca \"$CA nameConstraints=permitted;DNS:test\"; ssl client ca c.test ''; ssl server ca a.attest ''",
        ),
    ];
    check("openssl", [false; 4], &cases);
}
