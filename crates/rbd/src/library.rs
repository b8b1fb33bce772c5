//! The functions of `librbd.h` and `librados.h` that are used.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use libc::iovec;

use crate::Error;

/// librbd, which brings in the librados that it was built with.
const SONAME: &str = "librbd.so.1";

/// `RBD_WRITE_ZEROES_FLAG_THICK_PROVISION`.
pub(crate) const THICK: c_int = 1;

/// A cluster, a pool, an image or a completion.
pub(crate) type Handle = *mut c_void;
type Text = *const c_char;
pub(crate) type Callback = unsafe extern "C" fn(Handle, *mut c_void);

/// `rbd_config_option_t`.
#[repr(C)]
pub(crate) struct Setting {
    pub(crate) name: Text,
    pub(crate) value: Text,
    /// `RBD_CONFIG_SOURCE_CONFIG`, which is 0, unless the pool or the image has its own.
    pub(crate) source: c_int,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        #[derive(Debug)]
        pub(crate) struct Library {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
        }

        impl Library {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the library is Ceph's, and these are the types in its headers. It is
                // never unloaded, so the pointers stay valid.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(libloading::Library::new(SONAME)?);
                    Ok(Self { $($name: *library.get(stringify!($name))?,)+ })
                }
            }
        }
    };
}

functions! {
    rados_create(*mut Handle, Text) -> c_int;
    rados_conf_read_file(Handle, Text) -> c_int;
    rados_conf_set(Handle, Text, Text) -> c_int;
    rados_connect(Handle) -> c_int;
    rados_shutdown(Handle);
    rados_ioctx_create(Handle, Text, *mut Handle) -> c_int;
    rados_ioctx_set_namespace(Handle, Text);
    rados_ioctx_destroy(Handle);
    rados_cluster_fsid(Handle, *mut c_char, usize) -> c_int;
    rados_getaddrs(Handle, *mut *mut c_char) -> c_int;
    rados_buffer_free(*mut c_char);
    rados_blocklist_add(Handle, Text, u32) -> c_int;
    rados_wait_for_latest_osdmap(Handle) -> c_int;
    rados_getxattr(Handle, Text, Text, *mut c_char, usize) -> c_int;
    rados_setxattr(Handle, Text, Text, Text, usize) -> c_int;
    rados_rmxattr(Handle, Text, Text) -> c_int;
    rados_exec(Handle, Text, Text, Text, Text, usize, *mut c_char, usize) -> c_int;
    rados_aio_create_completion2(*mut c_void, Callback, *mut Handle) -> c_int;
    rados_aio_exec(Handle, Text, Handle, Text, Text, Text, usize, *mut c_char, usize) -> c_int;
    rados_aio_get_return_value(Handle) -> c_int;
    rados_aio_release(Handle);
    rbd_open(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_open_read_only(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_open_by_id_read_only(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_get_id(Handle, *mut c_char, usize) -> c_int;
    rbd_get_stripe_unit(Handle, *mut u64) -> c_int;
    rbd_snap_get_id(Handle, Text, *mut u64) -> c_int;
    rbd_close(Handle) -> c_int;
    rbd_get_size(Handle, *mut u64) -> c_int;
    rbd_config_image_list(Handle, *mut Setting, *mut c_int) -> c_int;
    rbd_config_image_list_cleanup(*mut Setting, c_int);
    rbd_aio_create_completion(*mut c_void, Callback, *mut Handle) -> c_int;
    rbd_aio_get_return_value(Handle) -> isize;
    rbd_aio_release(Handle);
    rbd_aio_readv(Handle, *const iovec, c_int, u64, Handle) -> c_int;
    rbd_aio_writev(Handle, *const iovec, c_int, u64, Handle) -> c_int;
    rbd_aio_flush(Handle, Handle) -> c_int;
    rbd_aio_discard(Handle, u64, u64, Handle) -> c_int;
    rbd_aio_write_zeroes(Handle, u64, usize, Handle, c_int, c_int) -> c_int;
}

impl Library {
    /// A failure is not remembered, so the library can be installed while the program runs.
    pub(crate) fn get() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        if let Some(library) = LOADED.get() {
            return Ok(library);
        }
        let library = Self::load().map_err(|error| {
            let detail = std::error::Error::source(&error).map(ToString::to_string);
            Error::Library(detail.unwrap_or_else(|| error.to_string()))
        })?;
        Ok(LOADED.get_or_init(|| library))
    }
}
