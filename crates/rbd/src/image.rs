//! An open image, with a connection to its cluster of its own.

use std::ffi::{CStr, CString, OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{null, null_mut};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, mem, thread};

use crate::library::{Handle, Library, Setting};
use crate::{Error, Options};

/// How long closing is waited for, which gives up the image's lock.
const CLOSING: Duration = Duration::from_secs(5);

/// Room for all of librbd's settings, of which there are under a hundred.
const MAX_SETTINGS: c_int = 1024;

/// These hold whatever the configuration file says.
const SETTINGS: [(&str, &str); 4] = [
    // A completed write must outlive the process.
    ("rbd_cache", "false"),
    // A guest could otherwise change the bytes under their checksum, or after a write has ended.
    ("rbd_disable_zero_copy_writes", "true"),
    // A core must not wait.
    ("rbd_non_blocking_aio", "true"),
    // A write that was given up could land after a later one.
    ("rados_osd_op_timeout", "0"),
];

/// Runs `work`, and stops waiting for it after `limit`. librbd waits for its cluster for ever.
pub(crate) fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (sender, receiver) = mpsc::channel();
    let thread = thread::Builder::new().name("rbd".into());
    thread.spawn(move || drop(sender.send(work()))).map_err(Error::Thread)?;
    receiver.recv_timeout(limit).map_err(|_| Error::Timeout(limit))?
}

fn check(status: c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::from_raw_os_error(status.saturating_neg())) } else { Ok(()) }
}

fn text(text: impl AsRef<OsStr>) -> Result<CString, Error> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

/// Each is null until it is open.
#[derive(Debug)]
struct Handles {
    cluster: Handle,
    pool: Handle,
    image: Handle,
}

// SAFETY: librados and librbd let any thread use a handle, and several at once.
unsafe impl Send for Handles {}
// SAFETY: as above.
unsafe impl Sync for Handles {}

impl Handles {
    const NONE: Self = Self { cluster: null_mut(), pool: null_mut(), image: null_mut() };

    fn close(self, library: &Library) {
        // SAFETY: each is open if it is not null, and is closed once, after what stands on it.
        unsafe {
            if !self.image.is_null() {
                (library.rbd_close)(self.image);
            }
            if !self.pool.is_null() {
                (library.rados_ioctx_destroy)(self.pool);
            }
            if !self.cluster.is_null() {
                (library.rados_shutdown)(self.cluster);
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct Image {
    pub(crate) library: &'static Library,
    handles: Handles,
    name: String,
}

impl Image {
    pub(crate) fn open(options: &Options, pool: &str, name: &str) -> Result<Self, Error> {
        let shown = options.snapshot.as_ref().map_or(name.into(), |it| format!("{name}@{it}"));
        let mut this = Self { library: Library::get()?, handles: Handles::NONE, name: shown };
        this.connect(options)?;
        let (library, handles) = (this.library, &mut this.handles);
        let [pool_name, namespace, name] = [text(pool)?, text(&options.namespace)?, text(name)?];
        let snapshot = options.snapshot.as_ref().map(text).transpose()?;
        let snapshot = snapshot.as_ref().map_or(null(), |it| it.as_ptr());
        let open =
            if options.is_read_only() { library.rbd_open_read_only } else { library.rbd_open };
        let (mut opened, mut image) = (null_mut(), null_mut());
        // SAFETY: the cluster is connected, the texts outlive the calls, and a handle is kept only
        // if its call has succeeded.
        let status = unsafe {
            check((library.rados_ioctx_create)(handles.cluster, pool_name.as_ptr(), &mut opened))
                .map_err(|cause| Error::Pool { name: pool.into(), cause })?;
            handles.pool = opened;
            (library.rados_ioctx_set_namespace)(opened, namespace.as_ptr());
            open(opened, name.as_ptr(), &mut image, snapshot)
        };
        this.check(status)?;
        this.handles.image = image;
        if !options.is_read_only() {
            this.check_overrides()?;
        }
        Ok(this)
    }

    /// What `rbd config` has stored with the pool or the image outranks [`SETTINGS`].
    fn check_overrides(&self) -> Result<(), Error> {
        let (library, mut count) = (self.library, MAX_SETTINGS);
        let mut all = Vec::<Setting>::with_capacity(count.unsigned_abs() as usize);
        // SAFETY: the image is open, and there is room for `count`. A call that succeeds has filled
        // in as many as it says, with texts that live until they are cleaned up.
        let overridden = unsafe {
            self.check((library.rbd_config_image_list)(
                self.handle(),
                all.as_mut_ptr(),
                &mut count,
            ))?;
            all.set_len(count.unsigned_abs() as usize);
            let is = |text, ours: &str| CStr::from_ptr(text).to_bytes() == ours.as_bytes();
            let overridden = SETTINGS.into_iter().find(|&(key, value)| {
                all.iter().any(|it| it.source != 0 && is(it.name, key) && !is(it.value, value))
            });
            (library.rbd_config_image_list_cleanup)(all.as_mut_ptr(), count);
            overridden
        };
        overridden.map_or(Ok(()), |(key, value)| {
            Err(Error::Overridden { name: self.name.clone(), key, value })
        })
    }

    fn connect(&mut self, options: &Options) -> Result<(), Error> {
        let (library, user) = (self.library, text(&options.user)?);
        let config = options.config.as_ref().map(text).transpose()?;
        let mut cluster = null_mut();
        // SAFETY: the texts outlive the calls. A null path means Ceph's usual places.
        unsafe {
            check((library.rados_create)(&mut cluster, user.as_ptr())).map_err(Error::Connect)?;
            self.handles.cluster = cluster;
            let config = config.as_ref().map_or(null(), |it| it.as_ptr());
            check((library.rados_conf_read_file)(cluster, config)).map_err(Error::Config)?;
        }
        // So that an attempt which is no longer waited for comes to an end.
        let seconds = (options.timeout.as_secs() + 1).to_string();
        let more = [("client_mount_timeout", &seconds[..])];
        let settings = SETTINGS.into_iter().chain(more).map(|(key, value)| (key, value.as_ref()));
        for (key, value) in
            settings.chain(options.keyring.iter().map(|it| ("keyring", it.as_os_str())))
        {
            let (key, value) = (text(key)?, text(value)?);
            // SAFETY: as above.
            let status = unsafe { (library.rados_conf_set)(cluster, key.as_ptr(), value.as_ptr()) };
            check(status).map_err(Error::Config)?;
        }
        // SAFETY: the cluster was created.
        check(unsafe { (library.rados_connect)(cluster) }).map_err(Error::Connect)
    }

    fn check(&self, status: c_int) -> Result<(), Error> {
        check(status).map_err(|cause| Error::Image { name: self.name.clone(), cause })
    }

    pub(crate) fn handle(&self) -> Handle {
        self.handles.image
    }

    /// It may ask the cluster.
    pub(crate) fn size(&self) -> Result<u64, Error> {
        let mut size = 0;
        // SAFETY: the image is open.
        self.check(unsafe { (self.library.rbd_get_size)(self.handle(), &mut size) }).map(|()| size)
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let (library, handles) = (self.library, mem::replace(&mut self.handles, Handles::NONE));
        // Nothing is cached, so nothing is lost if this does not end.
        let _ = within(CLOSING, move || {
            handles.close(library);
            Ok(())
        });
    }
}
