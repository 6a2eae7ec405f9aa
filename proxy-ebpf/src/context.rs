//! The working memory for one packet.

use core::hint::black_box;

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use proxy_common::{
    fast::FastEntry,
    flow::{Flow, InUse},
    hop::NextHop,
    net::{Address, L4Addr, Protocol, Tuple},
    node::{AddressRole, Settings},
    service::{ClientPolicy, ServiceId},
    time::Instant,
    verdict::{Pair, Verdict},
};

use crate::{
    bpf::{
        self,
        global::{Argument, references},
        maps::{IN_USE, SETTINGS, role_of, swap},
    },
    packet::{encap::DsrHeader, headers::Be16, parse::Packet},
};

/// It lives in a map, not on the stack, which is too small. The verifier does not follow values
/// through a map either, so the many ways of parsing a packet become one way on from there.
#[btf_map(name = "context")]
static CONTEXT: PerCpuArray<Context, { CONTEXTS as usize }> = PerCpuArray::new();

/// So many programs may interrupt each other on one CPU. Most kernels use only the first.
const CONTEXTS: u32 = 4;

/// The agent sets this on a PREEMPT_RT kernel, where one program can interrupt another on a CPU.
/// Elsewhere the verifier cuts out what depends on it.
#[unsafe(no_mangle)]
static IS_PREEMPTIBLE: u8 = 0;

#[inline(always)]
fn is_preemptible() -> bool {
    // SAFETY: It is a valid byte. The read is volatile since the loader changes it.
    unsafe { (&raw const IS_PREEMPTIBLE).read_volatile() != 0 }
}

#[repr(C)]
pub struct Context {
    pub packet: Packet,
    /// The key of the packet's flow.
    pub key: Tuple,
    /// The tuple that the packet leaves with. For an encapsulated one, the outer tuple.
    pub translated: Tuple,
    /// Where it leaves, if the programs route it.
    pub hop: NextHop,
    pub now: Instant,
    /// Whose packet it is, as far as that is known.
    pub service: ServiceId,
    /// The link address that it was sent to.
    pub received_by: [u16; 3],
    /// Whether another node has relayed it to this one.
    pub was_encapsulated: bool,
    /// Whether the egress program must know it again.
    pub needs_ticket: bool,
    pub trial: Trial,
    /// Whether it is a first fragment of an owned flow, and the kernel has others of its datagram.
    pub follows_orphans: bool,
    /// Of its destination, at ingress, unless the fast path has taken it.
    pub role: AddressRole,
    /// Read before any flow or Service, so that a check is never stamped with a later epoch than it saw.
    pub settings: Settings,
    pub in_use: InUse,
    /// The header that the packet came in, or leaves in.
    pub dsr: DsrHeader,
    pub choice: Choice,
    /// A flow's record and an entry of the fast path, before they are filed.
    pub draft: Flow,
    pub entry: FastEntry,
    pub pair: Pair,
    /// A copy of the pair's.
    pub verdict: Verdict,
    /// Where a trial's packet was seen to leave, while the FIB is asked.
    pub seen_hop: NextHop,
    /// Of a flow that is being opened by the FIB.
    pub mtu_of_replies: u16,
    /// A hop for XDP, before it is filed.
    pub known_hop: [u64; 9],
    pub query: Query,
    pub quote: Quote,
    /// The tick in which `now` was read.
    tick: u64,
    /// The state of [`Self::roll`].
    dice: u64,
    /// The destinations that this CPU has lately seen.
    known_roles: [KnownRole; KNOWN_ROLES],
    /// A byte of each tuple in the map `non_service`. These stay in the CPU's cache, as that does not.
    pub non_service_tags: [u8; 1 << NON_SERVICE_BITS],
    /// Its index in the map.
    place: u32,
    /// Not 0 while a program has it, where another could interrupt that one.
    is_taken: u32,
}

const KNOWN_ROLES: usize = 64;
pub const NON_SERVICE_BITS: u32 = 10;

/// A copy of an entry of `addresses`, or of its absence, for the epoch in which it was read.
#[repr(C)]
struct KnownRole {
    address: Address,
    epoch: u32,
    role: AddressRole,
}

/// The packet's part in earning a verdict.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Trial {
    None,
    FirstPacket,
    Answer,
}

/// The question of which backend a new flow gets, and its answer.
#[derive(Default)]
#[repr(C)]
pub struct Choice {
    pub backend: L4Addr,
    pub service: ServiceId,
    /// The backend's place in the set that the policy names.
    pub index: u32,
    /// Decides for the algorithms that pick at random.
    pub chance: u32,
    pub policy: ClientPolicy,
    /// Whether the flow counts toward the backend's load.
    pub is_counted: bool,
    /// Whether its Service has failover.
    pub fails_over: bool,
    /// Whether the programs may open the flow by themselves, as far as its Service goes.
    pub may_be_owned: bool,
    /// Whether it is for a ClusterIP that treats an unknown client as it does a pod.
    pub is_for_pods_alone: bool,
}

references!(Choice);

/// Room for the longest quote in an ICMP error.
pub type Quote = [u16; 64];

/// The kernel's `bpf_fib_lookup`, without its unions. It holds the answer afterwards.
#[derive(Default)]
#[repr(C)]
pub struct Query {
    pub family: u8,
    pub protocol: Protocol,
    pub source_port: Be16,
    pub destination_port: Be16,
    /// Going in, a packet's length. Coming out, the MTU if that was too long.
    pub length: u16,
    /// Going in, the device that the packet came by. Coming out, the one that it leaves by.
    pub device: u32,
    pub traffic_class: u32,
    pub source: [u32; 4],
    pub destination: [u32; 4],
    pub table: u32,
    pub source_mac: [u16; 3],
    pub next_hop_mac: [u16; 3],
}

impl Context {
    /// A context of this CPU's, for a program to take once and then [release](Self::release). It
    /// holds what the last packet left there. Fails if the programs that this one has interrupted
    /// have them all.
    #[inline(always)]
    pub fn take() -> Option<&'static mut Self> {
        Self::at(if is_preemptible() {
            take_a_free_one()
        } else {
            0
        })
    }

    #[inline(always)]
    fn at(place: u32) -> Option<&'static mut Self> {
        // SAFETY: The map starts as zeros, which is a valid `Context`. TC and XDP programs run
        // with bottom halves off, one at a time on a CPU, except where `is_taken` keeps them apart.
        CONTEXT.get_ptr_mut(place).map(|cx| unsafe { &mut *cx })
    }

    /// The context that a caller has passed, as the map's value that it is.
    #[inline(always)]
    fn again(passed: Option<&Self>) -> Option<&'static mut Self> {
        Self::at(if is_preemptible() { passed?.place } else { 0 })
    }

    #[inline(always)]
    pub fn release(&mut self) {
        if is_preemptible() {
            swap(&mut self.is_taken, 0);
        }
    }

    /// For a packet that may be of a flow.
    #[inline(always)]
    pub fn prepare(&mut self) -> Option<()> {
        (self.was_encapsulated, self.needs_ticket) = (false, false);
        (self.service, self.trial) = (ServiceId::NONE, Trial::None);
        self.follows_orphans = false;
        self.settings = *SETTINGS.get(0)?;
        self.in_use = *IN_USE.get(0)?;
        // The clock moves only with the kernel's tick, which takes no call to read.
        let tick = bpf::tick();
        if tick != self.tick {
            (self.tick, self.now) = (tick, bpf::now());
        }
        Some(())
    }

    /// Sets the role of the packet's destination, mostly with no search in a hash map.
    #[inline(always)]
    pub fn find_role(&mut self) {
        let (address, epoch) = (
            &self.packet.tuple.destination,
            self.settings.epochs.services,
        );
        let place = black_box((address.digest() >> 58) as usize) % KNOWN_ROLES;
        let Some(known) = self.known_roles.get_mut(place) else {
            return;
        };
        if known.address != *address || known.epoch != epoch {
            (known.address, known.epoch, known.role) = (*address, epoch, role_of(address));
        }
        self.role = known.role;
    }

    /// A number that is random enough for sampling, at less cost than a helper's.
    #[inline(always)]
    pub fn roll(&mut self) -> u32 {
        const MULTIPLIER: u64 = 6_364_136_223_846_793_005;
        self.dice = self.dice.wrapping_mul(MULTIPLIER).wrapping_add(1);
        (self.dice >> 48) as u32
    }
}

/// Returns its place, or one beyond the last.
#[inline(never)]
fn take_a_free_one() -> u32 {
    let take = |&place: &u32| {
        let cx = Context::at(place).and_then(|cx| (swap(&mut cx.is_taken, 1) == 0).then_some(cx));
        cx.map(|cx| cx.place = place).is_some()
    };
    (0..CONTEXTS).find(take).unwrap_or(CONTEXTS)
}

/// The callee looks the context up again, so that its fields can be keys. The pointer goes along
/// to show the compiler that the callee uses it.
impl Argument for &mut Context {
    type Wire = *mut Context;

    #[inline(always)]
    fn send(self) -> Self::Wire {
        self
    }

    #[inline(always)]
    unsafe fn receive(wire: Self::Wire) -> Option<Self> {
        // SAFETY: It is the context that was sent, and the caller is waiting.
        Context::again(unsafe { black_box(wire).as_ref() })
    }
}

impl Argument for &Context {
    type Wire = *const Context;

    #[inline(always)]
    fn send(self) -> Self::Wire {
        self
    }

    #[inline(always)]
    unsafe fn receive(wire: Self::Wire) -> Option<Self> {
        // SAFETY: As above.
        Context::again(unsafe { black_box(wire).as_ref() }).map(|cx| &*cx)
    }
}
