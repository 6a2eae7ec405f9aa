//! Builds a rule out of nftables' expressions. Each method is one match or statement of `nft`'s.

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;
use proxy_common::net::{Family, Protocol};

use super::{
    COUNTER_OBJECT,
    attribute::{DATA_VALUE, DATA_VERDICT, LIST_ITEM, VERDICT_CHAIN, VERDICT_CODE},
};
use crate::linux::netlink::{Attributes, Writer};

/// The bits of `ct status`.
pub mod status {
    pub const EXPECTED: u32 = 1;
    pub const SEEN_REPLY: u32 = 1 << 1;
    pub const ASSURED: u32 = 1 << 2;
    pub const CONFIRMED: u32 = 1 << 3;
    pub const SNAT: u32 = 1 << 4;
    pub const DNAT: u32 = 1 << 5;
    pub const HELPER: u32 = 1 << 13;
}

/// Something that a rule can load. Addresses are of the rule's family.
#[derive(Clone, Copy, Debug)]
pub enum Field {
    Source,
    Destination,
    Protocol,
    DestinationPort,
    /// So many bytes, from this offset in the transport header on.
    Transport {
        offset: u32,
        length: u32,
    },
    Mark,
    Priority,
    /// 0 for the host's own packets.
    InputDevice,
    InputDeviceName,
    State,
    Status,
    ConnectionMark,
    Zone,
    /// 0 for a flow's original direction, and 1 for its replies.
    Direction,
    OriginalSource,
    OriginalDestination,
    OriginalDestinationPort,
    /// A number below `modulus`, plus `offset`: at random, or each in its turn.
    Number {
        modulus: u32,
        offset: u32,
        is_random: bool,
    },
}

#[derive(Clone, Copy)]
pub enum Verdict<'a> {
    Drop,
    Accept,
    Return,
    Jump(&'a str),
    Goto(&'a str),
}

impl Verdict<'_> {
    pub(super) fn write(self, data: &mut Writer) {
        let (code, chain): (i32, _) = match self {
            Self::Drop => (0, None),
            Self::Accept => (1, None),
            Self::Jump(chain) => (-3, Some(chain)),
            Self::Goto(chain) => (-4, Some(chain)),
            Self::Return => (-5, None),
        };
        data.nest(DATA_VERDICT, |verdict| {
            verdict.be32(VERDICT_CODE, code.cast_unsigned());
            chain.map(|chain| verdict.text(VERDICT_CHAIN, chain));
        });
    }
}

const VERDICT_REGISTER: u32 = 0;
const FIRST: u32 = register(0);
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;

/// The register that starts at this 32-bit word, by the number that the kernel echoes.
const fn register(word: u32) -> u32 {
    if word.is_multiple_of(4) {
        1 + word / 4
    } else {
        8 + word
    }
}

fn family_number(family: Family) -> u8 {
    match family {
        Family::V4 => 2,
        Family::V6 => 10,
    }
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// The numbers in the methods below are each expression's own attributes, in `nf_tables.h`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Rule {
    expressions: Writer,
    family: Option<Family>,
}

#[expect(
    clippy::wrong_self_convention,
    reason = "these add a match, and ask nothing"
)]
impl Rule {
    /// For the packets of both families.
    pub fn new() -> Self {
        Self::default()
    }

    pub fn of(family: Family) -> Self {
        const NFPROTO: u32 = 15;
        let rule = Self {
            family: Some(family),
            ..Self::new()
        };
        rule.numbers("meta", &[(1, FIRST), (2, NFPROTO)])
            .compare(true, &[family_number(family)])
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        let mut rule = Self::new();
        rule.expressions.raw(bytes);
        rule
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.expressions.bytes()
    }

    pub(super) fn is_echoed_by(&self, found: &Self) -> bool {
        let [wanted, found] = [self, found].map(|rule| Attributes(rule.bytes()));
        let mut pairs = wanted.iter().zip(found.iter());
        wanted.iter().count() == found.iter().count()
            && pairs
                .all(|((_, wanted), (_, found))| Attributes(wanted).are_within(Attributes(found)))
    }

    /// A shorter `value` is compared with the field's start.
    pub fn is(self, field: Field, value: &[u8]) -> Self {
        self.load(&[field]).compare(true, value)
    }

    pub fn is_not(self, field: Field, value: &[u8]) -> Self {
        self.load(&[field]).compare(false, value)
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        self.is(Field::Protocol, &[protocol.number])
    }

    /// For a field that is a number in host order.
    pub fn has_bits(self, field: Field, mask: u32, value: u32) -> Self {
        self.load(&[field])
            .bitwise(&mask.to_ne_bytes(), &[0; 4])
            .compare(true, &value.to_ne_bytes())
    }

    pub fn has_any_bit(self, field: Field, mask: u32) -> Self {
        self.load(&[field])
            .bitwise(&mask.to_ne_bytes(), &[0; 4])
            .compare(false, &[0; 4])
    }

    /// For a field of one byte.
    pub fn lacks_flag(self, field: Field, flag: u8) -> Self {
        self.load(&[field])
            .bitwise(&[flag], &[0])
            .compare(true, &[0])
    }

    pub fn is_within(self, field: Field, net: IpNet) -> Self {
        let (mask, address) = (octets(net.netmask()), octets(net.network()));
        self.load(&[field])
            .bitwise(&mask, &vec![0; mask.len()])
            .compare(true, &address)
    }

    pub fn is_in(self, key: &[Field], set: &str) -> Self {
        self.load(key)
            .add("lookup", |data| _ = data.text(1, set).be32(2, FIRST))
    }

    pub fn is_not_in(self, key: &[Field], set: &str) -> Self {
        const INVERTED: u32 = 1;
        self.load(key).add("lookup", |data| {
            _ = data.text(1, set).be32(2, FIRST).be32(5, INVERTED);
        })
    }

    /// Clears some bits of the mark, and then sets some.
    pub fn change_mark(self, cleared: u32, set: u32) -> Self {
        let kept = !(cleared | set);
        self.load(&[Field::Mark])
            .bitwise(&kept.to_ne_bytes(), &set.to_ne_bytes())
            .numbers("meta", &[(2, 3), (3, FIRST)])
    }

    pub fn set_priority(self, priority: u32) -> Self {
        self.immediate(FIRST, &priority.to_ne_bytes())
            .numbers("meta", &[(2, 2), (3, FIRST)])
    }

    pub fn add_to_priority(self, bits: u32) -> Self {
        self.load(&[Field::Priority])
            .bitwise(&(!bits).to_ne_bytes(), &bits.to_ne_bytes())
            .numbers("meta", &[(2, 2), (3, FIRST)])
    }

    /// Rewrites an IPv4 packet's source or destination, without telling conntrack.
    pub fn set_address(self, field: Field, ip: IpAddr) -> Self {
        self.immediate(FIRST, &octets(ip)).store_address(field)
    }

    pub fn copy_address(self, from: Field, to: Field) -> Self {
        self.load(&[from]).store_address(to)
    }

    /// Adds the packet's key to a dynamic set, or has it last longer.
    pub fn update(self, key: &[Field], set: &str, timeout: Duration) -> Self {
        self.update_with(key, set, timeout, |_| {})
    }

    /// The same, and counts the packet in that element.
    pub fn count_by(self, key: &[Field], set: &str, timeout: Duration) -> Self {
        self.update_with(key, set, timeout, |data| {
            data.nest(7, |counter| _ = counter.text(1, "counter").nest(2, |_| {}));
        })
    }

    /// The same, and ends the rule for all but so many packets a second of each key.
    pub fn limit_by(self, key: &[Field], set: &str, timeout: Duration, rate: u64) -> Self {
        const BURST: u32 = 5;
        self.update_with(key, set, timeout, |data| {
            data.nest(7, |limit| {
                limit.text(1, "limit").nest(2, |it| {
                    it.put(1, rate.to_be_bytes())
                        .put(2, 1_u64.to_be_bytes())
                        .be32(3, BURST);
                });
            });
        })
    }

    fn update_with(
        self,
        key: &[Field],
        set: &str,
        timeout: Duration,
        more: impl FnOnce(&mut Writer),
    ) -> Self {
        const UPDATE: u32 = 1;
        let millis = u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX);
        self.load(key).add("dynset", |data| {
            data.text(1, set)
                .be32(3, UPDATE)
                .be32(4, FIRST)
                .put(6, millis.to_be_bytes());
            more(data);
        })
    }

    pub fn count(self, counter: &str) -> Self {
        self.add("objref", |data| {
            _ = data.be32(1, COUNTER_OBJECT).text(2, counter);
        })
    }

    /// Hands the packet to whoever listens on that group of `nfnetlink_log`, if anybody does.
    pub fn log(self, group: u16, prefix: &str) -> Self {
        self.add("log", |data| {
            _ = data.put(1, group.to_be_bytes()).text(2, prefix);
        })
    }

    pub fn then(self, verdict: Verdict<'_>) -> Self {
        self.add("immediate", |data| {
            _ = data
                .be32(1, VERDICT_REGISTER)
                .nest(2, |it| verdict.write(it));
        })
    }

    pub fn verdict_map(self, key: &[Field], map: &str) -> Self {
        self.load(key).add("lookup", |data| {
            _ = data.text(1, map).be32(2, FIRST).be32(3, VERDICT_REGISTER);
        })
    }

    /// Answers TCP with a reset, and the others with "port unreachable".
    pub fn reject(self, protocol: Protocol) -> Self {
        const TCP_RESET: u32 = 1;
        const ICMP_OF_FAMILY: u32 = 2;
        const PORT_UNREACHABLE: u8 = 1;
        self.add("reject", |data| match protocol {
            Protocol::TCP => _ = data.be32(1, TCP_RESET),
            _ => _ = data.be32(1, ICMP_OF_FAMILY).put(2, [PORT_UNREACHABLE]),
        })
    }

    /// Hides a TCP segment from conntrack, and gives it another source port.
    pub fn untracked_from(self, port: u16) -> Self {
        let store = [
            (5, FIRST),
            (2, TRANSPORT_HEADER),
            (3, 0),
            (4, 2),
            (6, 1),
            (7, 16),
        ];
        let rule = self
            .add("notrack", |_| {})
            .immediate(FIRST, &port.to_be_bytes());
        rule.numbers("payload", &store)
    }

    pub fn masquerade(self) -> Self {
        const FULLY_RANDOM: u32 = 1 << 4;
        self.numbers("masq", &[(1, FULLY_RANDOM)])
    }

    pub fn dnat(self, ip: IpAddr, port: u16) -> Self {
        self.immediate(FIRST, &octets(ip))
            .immediate(register(4), &port.to_be_bytes())
            .translate(4)
    }

    /// To the address and the port that `map` has for the key. With none, the rule ends there.
    pub fn dnat_by(self, key: &[Field], map: &str) -> Self {
        let words = self.address_length() / 4;
        let rule = self.load(key).add("lookup", |data| {
            _ = data.text(1, map).be32(2, FIRST).be32(3, FIRST);
        });
        rule.translate(words)
    }

    fn translate(self, port_word: u32) -> Self {
        const DESTINATION: u32 = 1;
        let family = family_number(self.family.unwrap_or(Family::V4)).into();
        self.numbers(
            "nat",
            &[
                (1, DESTINATION),
                (2, family),
                (3, FIRST),
                (5, register(port_word)),
            ],
        )
    }

    fn address_length(&self) -> u32 {
        if self.family == Some(Family::V6) {
            16
        } else {
            4
        }
    }

    /// Loads the fields one after the other, as a concatenation.
    fn load(mut self, fields: &[Field]) -> Self {
        let (address, is_v6) = (self.address_length(), self.family == Some(Family::V6));
        let by_family = |v4, v6| if is_v6 { v6 } else { v4 };
        let mut word = 0;
        for &field in fields {
            let into = register(word);
            let payload = |rule: Self, base, offset, length| {
                (
                    rule.numbers("payload", &[(1, into), (2, base), (3, offset), (4, length)]),
                    length,
                )
            };
            let meta =
                |rule: Self, key, length| (rule.numbers("meta", &[(1, into), (2, key)]), length);
            let conntrack = |rule: Self, key| (rule.numbers("ct", &[(1, into), (2, key)]), 4);
            let original = |rule: Self, key, length| {
                (
                    rule.add("ct", |data| _ = data.be32(1, into).be32(2, key).put(3, [0])),
                    length,
                )
            };
            let length;
            (self, length) = match field {
                Field::Source => payload(self, NETWORK_HEADER, by_family(12, 8), address),
                Field::Destination => payload(self, NETWORK_HEADER, by_family(16, 24), address),
                Field::DestinationPort => payload(self, TRANSPORT_HEADER, 2, 2),
                Field::Transport { offset, length } => {
                    payload(self, TRANSPORT_HEADER, offset, length)
                }
                Field::Priority => meta(self, 2, 4),
                Field::Mark => meta(self, 3, 4),
                Field::InputDevice => meta(self, 4, 4),
                Field::InputDeviceName => meta(self, 6, 16),
                Field::Protocol => meta(self, 16, 1),
                Field::State => conntrack(self, 0),
                Field::Direction => conntrack(self, 1),
                Field::Status => conntrack(self, 2),
                Field::ConnectionMark => conntrack(self, 3),
                Field::Zone => conntrack(self, 17),
                Field::OriginalDestinationPort => original(self, 12, 2),
                Field::OriginalSource => original(self, by_family(19, 21), address),
                Field::OriginalDestination => original(self, by_family(20, 22), address),
                Field::Number {
                    modulus,
                    offset,
                    is_random,
                } => {
                    let numbers = [(1, into), (2, modulus), (3, is_random.into()), (4, offset)];
                    (self.numbers("numgen", &numbers), 4)
                }
            };
            word += length.div_ceil(4);
        }
        self
    }

    /// Updates the header's checksum, and the transport's.
    fn store_address(self, field: Field) -> Self {
        let offset = if matches!(field, Field::Source) {
            12
        } else {
            16
        };
        self.numbers(
            "payload",
            &[
                (5, FIRST),
                (2, NETWORK_HEADER),
                (3, offset),
                (4, 4),
                (6, 1),
                (7, 10),
                (8, 1),
            ],
        )
    }

    fn compare(self, is_equal: bool, value: &[u8]) -> Self {
        self.add("cmp", |data| {
            data.be32(1, FIRST)
                .be32(2, (!is_equal).into())
                .nest(3, |it| _ = it.put(DATA_VALUE, value));
        })
    }

    fn bitwise(self, and: &[u8], xor: &[u8]) -> Self {
        self.add("bitwise", |data| {
            data.be32(1, FIRST)
                .be32(2, FIRST)
                .be32(3, and.len().try_into().unwrap_or(0));
            data.nest(4, |it| _ = it.put(DATA_VALUE, and))
                .nest(5, |it| _ = it.put(DATA_VALUE, xor));
        })
    }

    fn immediate(self, into: u32, value: &[u8]) -> Self {
        self.add("immediate", |data| {
            _ = data
                .be32(1, into)
                .nest(2, |it| _ = it.put(DATA_VALUE, value));
        })
    }

    fn numbers(self, name: &str, numbers: &[(u16, u32)]) -> Self {
        self.add(name, |data| {
            for &(kind, number) in numbers {
                data.be32(kind, number);
            }
        })
    }

    fn add(mut self, name: &str, data: impl FnOnce(&mut Writer)) -> Self {
        self.expressions.nest(LIST_ITEM, |expression| {
            _ = expression.text(1, name).nest(2, data);
        });
        self
    }
}
