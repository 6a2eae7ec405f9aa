//! What TC's and XDP's packets have in common, so that one parser and one rewriter serve both.

use proxy_common::checksum::Sum;

use crate::packet::headers::Header;

/// No header that the programs read starts further into a frame.
pub const LAST_OFFSET: u16 = 0x3ff;

/// Reads a field of a program's context.
macro_rules! field {
    ($frame:ident.$($field:tt)+) => {
        // SAFETY: The pointer is the program's context. The read is volatile because helpers
        // change these fields, and because the verifier accepts only whole, direct loads.
        unsafe { (&raw const (*$frame.0).$($field)+).read_volatile() }
    };
}
pub(crate) use field;

/// A change to what a transport checksum covers.
#[derive(Clone, Copy, Default)]
pub struct Change {
    /// To the pseudo-header.
    pub addresses: Sum,
    pub message: Sum,
}

pub trait Frame: Copy {
    /// Where the bytes that can be reached directly start and end.
    fn bounds(self) -> (usize, usize);

    /// Counts the parts out of reach too.
    fn is_as_long_as(self, length: u16) -> bool;

    /// Whether this is several SCTP packets behind one set of headers. Their chunks are out of
    /// reach and must stay so: pulling would move the borders between the packets.
    #[inline(always)]
    fn is_a_bundle(self) -> bool {
        false
    }

    /// Updates the transport checksum at `offset`. With `is_udp`, 0 there means that it has none.
    fn update_checksum(self, offset: u16, change: Change, is_udp: bool) -> Option<()>;

    /// Accounts for a change that no checksum within the packet cancels out.
    fn note_change(self, change: Sum);

    /// Lets `edit` see the header at `offset`, if the frame reaches that far.
    #[inline(always)]
    fn with<H: Header, T>(self, offset: u16, edit: impl FnOnce(&mut H) -> T) -> Option<T> {
        const { assert!(align_of::<H>() <= 2) };
        let (start, end) = self.bounds();
        let header = start + usize::from(offset & LAST_OFFSET & !1);
        if header + size_of::<H>() > end {
            return None;
        }
        // SAFETY: The header lies within the frame, at an even offset from an even address, and is
        // valid with any bits. The reference ends before any helper can move the frame.
        Some(edit(unsafe { &mut *(header as *mut H) }))
    }
}
