//! The few `bpf(2)` calls that aya does not offer.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd as _, FromRawFd as _, OwnedFd},
        unix::ffi::OsStrExt as _,
    },
    path::Path,
    ptr,
};

use nix::libc;

const _: () = assert!(
    size_of::<usize>() == size_of::<u64>(),
    "bpf(2) takes 64-bit addresses"
);

/// # Safety
///
/// `arguments` must be `command`'s, and every address in it valid for what `command` does there.
pub unsafe fn bpf<T>(command: libc::c_int, arguments: &mut T) -> io::Result<libc::c_long> {
    // SAFETY: As the caller promises.
    match unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            ptr::from_mut(arguments),
            size_of::<T>(),
        )
    } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

pub fn address<T: ?Sized>(of: *const T) -> usize {
    of.cast::<u8>().expose_provenance()
}

/// Takes a pinned link off its hook at once. Unpinning does that too, but only some time later.
pub fn detach_link(pin: &Path) -> io::Result<()> {
    const OBJ_GET: libc::c_int = 7;
    const LINK_DETACH: libc::c_int = 34;

    let path = CString::new(pin.as_os_str().as_bytes())?;
    // SAFETY: The arguments are the address of a C string and no flags.
    let link = unsafe { bpf(OBJ_GET, &mut [address(path.as_ptr()), 0]) }?;
    // SAFETY: The call has given a new descriptor, which nothing else owns.
    let link = unsafe { OwnedFd::from_raw_fd(link.try_into().map_err(io::Error::other)?) };
    // SAFETY: The one argument is a descriptor.
    unsafe { bpf(LINK_DETACH, &mut link.as_raw_fd()) }.map(drop)
}
