//! A one-node Ceph on loopback: a monitor, and an OSD that keeps its objects in memory.
//!
//! Debian's packages are unpacked and not installed, as that would start services.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::free_port;
use crate::guest::cache;
use crate::guest::debian::{Apt, library_folders, library_path};
use crate::{Process, WAIT_TIMEOUT, tmpfs_dir};

const CACHE_ENTRY: &str = "ceph";
const PACKAGES: [&str; 4] = ["ceph-base", "ceph-common", "ceph-mon", "ceph-osd"];

/// A cluster with no authentication and a pool called `rbd`. Dropping it kills it.
#[derive(Debug)]
pub struct Ceph {
    daemons: Vec<Process>,
    root: PathBuf,
    dir: TempDir,
}

impl Ceph {
    /// Downloads the packages, unless the cache has them.
    pub fn fetch() -> Result<()> {
        cache::fill_with_libraries(CACHE_ENTRY, |root| {
            let apt = Apt::update()?;
            apt.unpack(&apt.with_libraries(&PACKAGES)?, root)
        })
    }

    /// Says why it could not start, if it has not been fetched.
    pub fn find() -> Result<PathBuf> {
        cache::find(CACHE_ENTRY)
    }

    /// Starts a cluster, whose daemons `prepare` may adjust. Requests wait until its OSD is up.
    pub fn start(prepare: impl Fn(&mut Command)) -> Result<Self> {
        let mut ceph = Self { daemons: Vec::new(), root: Self::find()?, dir: tmpfs_dir()? };
        fs::write(ceph.config(), ceph.settings(free_port()?))?;
        fs::create_dir(ceph.dir.path().join("osd"))?;
        ceph.run("ceph-mon --mkfs --id a")?;
        ceph.run("ceph-osd --mkfs --id 0 --no-mon-config")?;
        let launch = |ceph: &mut Self, line| {
            let mut command = ceph.command(line)?;
            command.stderr(File::options().create(true).append(true).open(ceph.log())?);
            prepare(&mut command);
            Process::spawn(command).map(|daemon| ceph.daemons.push(daemon))
        };
        launch(&mut ceph, "ceph-mon --foreground --id a")?;
        let pool = r#"{"prefix": "osd pool create", "pool": "rbd", "pg_num": 8}"#;
        tell_monitor(&ceph.config(), &[r#"{"prefix": "osd create"}"#, pool])?;
        launch(&mut ceph, "ceph-osd --foreground --id 0")?;
        Ok(ceph)
    }

    fn settings(&self, port: u16) -> String {
        let (dir, [libraries, _]) = (self.dir.path().display(), library_folders(&self.root));
        let (libraries, log) = (libraries.display(), self.log());
        format!(
            "[global]
             fsid = 5a1b7c1e-0000-4000-8000-{port:012}
             mon_host = [v2:127.0.0.1:{port}]
             public_addr = 127.0.0.1
             cluster_addr = 127.0.0.1
             ms_bind_msgr1 = false
             auth_cluster_required = none
             auth_service_required = none
             auth_client_required = none
             keyring = /dev/null
             run_dir = {dir}
             crash_dir = {dir}
             admin_socket =
             log_file = {log}
             mon_cluster_log_file = {log}
             mon_data = {dir}/mon
             mon_data_avail_crit = 0
             paxos_propose_interval = 0.05
             osd_data = {dir}/osd
             osd_objectstore = memstore
             osd_pool_default_size = 1
             osd_crush_chooseleaf_type = 0
             osd_class_dir = {libraries}/rados-classes
             osd_open_classes_on_start = false
             osd_erasure_code_plugins =
             erasure_code_dir = {libraries}/ceph/erasure-code
             plugin_dir = {libraries}/ceph
             [mon]
             public_addr = v2:127.0.0.1:{port}\n",
            log = log.display(),
        )
        .replace("\n             ", "\n")
    }

    /// The cluster's `ceph.conf`.
    pub fn config(&self) -> PathBuf {
        self.dir.path().join("ceph.conf")
    }

    fn log(&self) -> PathBuf {
        self.dir.path().join("log")
    }

    fn command(&self, line: &str) -> Result<Command> {
        let mut words = line.split(' ');
        let mut command = Command::new(self.root.join("usr/bin").join(words.next().unwrap_or("")));
        command.arg("--conf").arg(self.config()).args(words);
        command.env("LD_LIBRARY_PATH", library_path(&[&self.root]));
        Ok(command)
    }

    /// Runs one of Ceph's programs, such as `rbd create disk --size 16M`, which must succeed.
    pub fn run(&self, line: &str) -> Result<String> {
        Process::stdout_of(self.command(line)?, WAIT_TIMEOUT)
    }
}

impl Drop for Ceph {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.log()).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- Ceph's log ends ---\n{}",
                lines[lines.len().saturating_sub(20)..].join("\n")
            );
        }
    }
}

/// Through librados, since the `ceph` command needs Python.
fn tell_monitor(config: &Path, commands: &[&str]) -> Result<()> {
    type Cluster = *mut c_void;
    type Text = *const c_char;
    type Out = *mut c_void;
    type Tell =
        unsafe extern "C" fn(Cluster, *const Text, usize, Text, usize, Out, Out, Out, Out) -> c_int;
    let config = CString::new(config.as_os_str().as_bytes())?;
    // SAFETY: these are the types in librados.h, the texts outlive the calls, results that are not
    // wanted may be null, and the library is never unloaded.
    unsafe {
        let rados = std::mem::ManuallyDrop::new(libloading::Library::new("librados.so.2")?);
        let create =
            rados.get::<unsafe extern "C" fn(*mut Cluster, Text) -> c_int>("rados_create")?;
        let read =
            rados.get::<unsafe extern "C" fn(Cluster, Text) -> c_int>("rados_conf_read_file")?;
        let connect = rados.get::<unsafe extern "C" fn(Cluster) -> c_int>("rados_connect")?;
        let tell = rados.get::<Tell>("rados_mon_command")?;
        let shutdown = rados.get::<unsafe extern "C" fn(Cluster)>("rados_shutdown")?;
        let (mut cluster, none) = (null_mut(), null_mut());
        let is_in = create(&mut cluster, null()) == 0
            && read(cluster, config.as_ptr()) == 0
            && connect(cluster) == 0;
        ensure!(is_in, "cannot reach Ceph's monitor");
        for &command in commands {
            let text = CString::new(command)?;
            let status = tell(cluster, &text.as_ptr(), 1, null(), 0, none, none, none, none);
            ensure!(status == 0, "Ceph's monitor answered {command} with {status}");
        }
        shutdown(cluster);
    }
    Ok(())
}
