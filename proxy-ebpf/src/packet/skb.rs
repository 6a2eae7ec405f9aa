//! A socket buffer, as TC sees it: safe access to its fields and to the helpers that change it.

use core::{ffi::c_void, ptr};

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6,
        BPF_F_ADJ_ROOM_ENCAP_L4_UDP, BPF_F_ADJ_ROOM_FIXED_GSO, BPF_F_INGRESS, BPF_F_MARK_MANGLED_0,
        BPF_F_PSEUDO_HDR, bpf_adj_room_mode::BPF_ADJ_ROOM_MAC, bpf_tunnel_key,
    },
    helpers,
    programs::TcContext,
};
use bytemuck::Pod;
use proxy_common::checksum::Sum;

use crate::{
    bpf::global::Argument,
    packet::{
        frame::{Change, Frame, field},
        headers::{Be16, Ethernet, Header as _},
        tag::Tag,
    },
};

const PACKET_HOST: u32 = 0;
const PACKET_OTHERHOST: u32 = 3;

#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

impl From<TcContext> for Skb {
    fn from(tc: TcContext) -> Self {
        Self(tc.skb.skb)
    }
}

impl Argument for Skb {
    type Wire = *mut __sk_buff;

    #[inline(always)]
    fn send(self) -> Self::Wire {
        self.0
    }

    #[inline(always)]
    unsafe fn receive(wire: Self::Wire) -> Option<Self> {
        Some(Self(wire))
    }
}

macro_rules! set {
    ($skb:ident.$field:ident = $value:expr) => {{
        let value = $value;
        // SAFETY: The pointer is the program's context, and TC programs may write this field.
        unsafe { (&raw mut (*$skb.0).$field).write_volatile(value) }
    }};
}

macro_rules! helper {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: The verifier checks every argument against the helper's signature, and no
        // reference into the packet is alive: `Frame::with` never calls one.
        unsafe { helpers::$name($($argument),*) }
    };
}

fn succeeded(code: i64) -> Option<()> {
    (code == 0).then_some(())
}

#[expect(clippy::cast_possible_truncation, reason = "verdicts are small")]
fn verdict(code: i64) -> i32 {
    code as i32
}

impl Skb {
    pub fn as_context(self) -> *mut c_void {
        self.0.cast()
    }

    pub fn length(self) -> u32 {
        field!(self.len)
    }

    pub fn device(self) -> u32 {
        field!(self.ifindex)
    }

    /// At egress: the device that routing or a bridge saw the packet come in by, or 0.
    pub fn came_in_by(self) -> u32 {
        field!(self.ingress_ifindex)
    }

    pub fn mark(self) -> u32 {
        field!(self.mark)
    }

    pub fn set_mark(self, mark: u32) {
        set!(self.mark = mark);
    }

    pub fn priority(self) -> u32 {
        field!(self.priority)
    }

    pub fn set_priority(self, priority: u32) {
        set!(self.priority = priority);
    }

    #[expect(clippy::cast_possible_truncation, reason = "a 16-bit field, widened")]
    pub fn ethertype(self) -> Be16 {
        Be16(field!(self.protocol) as u16)
    }

    /// A frame with a VLAN ID is seen again, without it, on that VLAN's device.
    pub fn is_for_a_vlan(self) -> bool {
        field!(self.vlan_present) != 0 && field!(self.vlan_tci) & 0xfff != 0
    }

    pub fn is_for_this_device(self) -> bool {
        field!(self.pkt_type) == PACKET_HOST
    }

    pub fn is_for_another_device(self) -> bool {
        field!(self.pkt_type) == PACKET_OTHERHOST
    }

    /// The payload of each segment that this packet will be cut into, or 0.
    pub fn segment_size(self) -> u32 {
        field!(self.gso_size)
    }

    pub fn tag(self) -> Tag {
        Tag(field!(self.tc_index))
    }

    pub fn set_tag(self, tag: Tag) {
        set!(self.tc_index = tag.0);
    }

    /// Whether its route tells a tunnel device where to send it, which a redirect would not.
    #[inline(always)]
    pub fn has_tunnel_key(self) -> bool {
        const IS_ABSENT: i64 = -22;
        // The shortest form that the kernel takes. A key of the other family gives another error.
        let mut key = [0_u32; 2];
        let into = key.as_mut_ptr().cast::<bpf_tunnel_key>();
        helper!(bpf_skb_get_tunnel_key(self.0, into, 8, 0)) != IS_ABSENT
    }

    #[inline(always)]
    pub fn read<T: Pod>(self, offset: u32, into: &mut T) -> Option<()> {
        let (skb, into) = (self.as_context(), ptr::from_mut(into).cast());
        succeeded(helper!(bpf_skb_load_bytes(
            skb,
            offset,
            into,
            T::LENGTH.into()
        )))
    }

    #[inline(always)]
    pub fn write<T: Pod>(self, offset: u32, from: &T) -> Option<()> {
        let from = ptr::from_ref(from).cast();
        succeeded(helper!(bpf_skb_store_bytes(
            self.0,
            offset,
            from,
            T::LENGTH.into(),
            0
        )))
    }

    /// Brings the first `length` bytes within direct reach, or all that there are.
    pub fn pull(self, length: u16) -> Option<()> {
        let length = self.length().min(length.into());
        succeeded(helper!(bpf_skb_pull_data(self.0, length)))
    }

    /// Copies `length` bytes to the start of `into`, whose size is a power of two and no less.
    #[inline(always)]
    pub fn load<T: Pod>(self, offset: u16, length: u16, into: &mut T) -> Option<()> {
        let length = (core::hint::black_box(u32::from(length)).wrapping_sub(1)
            & u32::from(T::LENGTH - 1))
            + 1;
        let (skb, into) = (self.as_context(), ptr::from_mut(into).cast());
        succeeded(helper!(bpf_skb_load_bytes(
            skb,
            offset.into(),
            into,
            length
        )))
    }

    pub fn resize(self, length: u16) -> Option<()> {
        succeeded(helper!(bpf_skb_change_tail(self.0, length.into(), 0)))
    }

    /// Makes room between the link header and the IP header.
    pub fn insert_room(self, length: u16) -> Option<()> {
        self.adjust_room(length.into(), 0)
    }

    /// The same, for IP and UDP headers that segmentation is to repeat.
    pub fn make_room_for_tunnel(self, length: u16, is_v4: bool) -> Option<()> {
        let network = if is_v4 {
            BPF_F_ADJ_ROOM_ENCAP_L3_IPV4
        } else {
            BPF_F_ADJ_ROOM_ENCAP_L3_IPV6
        };
        let flags = network | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_FIXED_GSO;
        self.adjust_room(length.into(), flags)
    }

    /// Takes `length` bytes of a tunnel's headers away.
    pub fn decapsulate(self, length: u16) -> Option<()> {
        self.adjust_room(-i32::from(length), BPF_F_ADJ_ROOM_FIXED_GSO)
    }

    fn adjust_room(self, change: i32, flags: u32) -> Option<()> {
        succeeded(helper!(bpf_skb_adjust_room(
            self.0,
            change,
            BPF_ADJ_ROOM_MAC,
            flags.into()
        )))
    }

    /// Has the device's ingress hook see a copy with `tag`, once this program is done.
    pub fn receive_copy(self, tag: Tag) {
        let own = self.tag();
        self.set_tag(tag);
        helper!(bpf_clone_redirect(
            self.0,
            self.device(),
            BPF_F_INGRESS.into()
        ));
        self.set_tag(own);
    }

    /// Puts a blank Ethernet header before a packet that has no link header.
    pub fn push_ethernet(self) -> Option<()> {
        succeeded(helper!(bpf_skb_change_head(
            self.0,
            Ethernet::LENGTH.into(),
            0
        )))?;
        let ethertype = self.ethertype();
        self.with(0, |header: &mut Ethernet| header.ethertype = ethertype)
    }

    pub fn address_to_this_host(self) {
        helper!(bpf_skb_change_type(self.0, PACKET_HOST));
    }
}

pub fn send(device: u32) -> i32 {
    verdict(helper!(bpf_redirect(device, 0)))
}

/// At ingress: has the other end of a veth receive the packet at once, with no queue between.
pub fn hand_to_peer(device: u32) -> i32 {
    verdict(helper!(bpf_redirect_peer(device, 0)))
}

/// Sends by way of the kernel's neighbour table, which resolves the next hop if it must.
pub fn send_to_neighbour(device: u32) -> i32 {
    verdict(helper!(bpf_redirect_neigh(device, ptr::null_mut(), 0, 0)))
}

impl Frame for Skb {
    #[inline(always)]
    fn is_a_bundle(self) -> bool {
        const GSO_BY_FRAGS: u32 = 0xffff;
        self.segment_size() == GSO_BY_FRAGS
    }

    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        (field!(self.data) as usize, field!(self.data_end) as usize)
    }

    #[inline(always)]
    fn is_as_long_as(self, length: u16) -> bool {
        self.length() >= length.into()
    }

    /// Only the kernel knows whether the field is final, or left for a NIC to finish.
    #[inline(always)]
    fn update_checksum(self, offset: u16, change: Change, is_udp: bool) -> Option<()> {
        let zero = if is_udp { BPF_F_MARK_MANGLED_0 } else { 0 };
        let update = |change: Sum, flags: u32| {
            // So it is on a backend's node, and for ports that stay.
            if change.is_zero() {
                return Some(());
            }
            let (offset, change) = (offset.into(), change.fold().into());
            succeeded(helper!(bpf_l4_csum_replace(
                self.0,
                offset,
                0,
                change,
                flags.into()
            )))
        };
        update(change.addresses, zero | BPF_F_PSEUDO_HDR)?;
        update(change.message, zero)
    }

    /// Some NICs hand over a sum of the whole packet, and the stack checks against it.
    #[inline(always)]
    fn note_change(self, change: Sum) {
        helper!(bpf_csum_update(self.0, change.fold().into()));
    }
}
