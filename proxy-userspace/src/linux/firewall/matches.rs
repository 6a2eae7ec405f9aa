//! iptables' match and target extensions (`xt_*.h`), whose data is the same in both interfaces.

use proxy_common::net::Family;

use super::{Action, Condition, NewRule, Rule, text};

pub const TCP: u8 = 6;

const COMMENT_SIZE: usize = 256;
const CONNTRACK_SIZE: usize = 168;
/// Offsets in the `conntrack` match: what it compares, what it inverts, and the states.
const CONNTRACK_FLAGS: usize = 146;
const CONNTRACK_INVERSIONS: usize = 148;
const CONNTRACK_STATES: usize = 150;
const BY_STATE: u16 = 1;
const RANDOM_FULLY: u32 = 1 << 4;

pub struct Extension {
    pub name: &'static str,
    pub revision: u8,
    /// Padded to eight bytes.
    pub info: Vec<u8>,
}

fn new(name: &'static str, revision: u8, size: usize, fields: &[(usize, &[u8])]) -> Extension {
    let mut info = vec![0; size];
    for &(at, value) in fields {
        info[at..][..value.len()].copy_from_slice(value);
    }
    Extension {
        name,
        revision,
        info,
    }
}

pub fn target(action: Action, family: Family) -> Extension {
    let (one, flags) = (&1_u32.to_ne_bytes(), &RANDOM_FULLY.to_ne_bytes());
    match (action, family) {
        // The value, then the mask.
        (Action::Unmark(bits), _) => new("MARK", 2, 8, &[(4, &bits.to_ne_bytes())]),
        // IPv4 has a list of ranges, with its length first.
        (Action::Masquerade, Family::V4) => new("MASQUERADE", 0, 24, &[(0, one), (4, flags)]),
        (Action::Masquerade, Family::V6) => new("MASQUERADE", 0, 40, &[(0, flags)]),
    }
}

/// What a target does, if [`target`] could have written it.
pub fn action(name: &str, info: &[u8]) -> Option<Action> {
    let bits = u32::from_ne_bytes(*info.get(4..)?.first_chunk()?);
    let is_this = |action, family| {
        let known = target(action, family);
        known.name == name && known.info == info
    };
    [Action::Unmark(bits), Action::Masquerade]
        .into_iter()
        .find(|&action| is_this(action, Family::V4) || is_this(action, Family::V6))
}

pub fn of_condition(condition: Condition) -> Option<Extension> {
    match condition {
        Condition::Always => None,
        Condition::Mark(mark) => {
            let mark = &mark.to_ne_bytes();
            Some(new("mark", 1, 16, &[(0, mark), (4, mark)]))
        }
        Condition::States(states) => {
            let (flags, states) = (&BY_STATE.to_ne_bytes(), &states.to_ne_bytes());
            let fields: [(_, &[u8]); 2] = [(CONNTRACK_FLAGS, flags), (CONNTRACK_STATES, states)];
            Some(new("conntrack", 3, CONNTRACK_SIZE, &fields))
        }
        Condition::TcpPort(port) => {
            // The range of source ports, then that of destination ports.
            let ranges = [0, u16::MAX, port, port];
            Some(new("tcp", 0, 16, &[(0, bytemuck::bytes_of(&ranges))]))
        }
    }
}

pub fn of(rule: &NewRule) -> impl Iterator<Item = Extension> {
    let comment = new("comment", 0, COMMENT_SIZE, &[(0, rule.comment.as_bytes())]);
    of_condition(rule.condition).into_iter().chain([comment])
}

/// Notes in `rule` what is understood of one of its matches.
pub fn read(name: &str, info: &[u8], rule: &mut Rule) {
    match name {
        "tcp" => rule.destination_port = rule.destination_port.or_else(|| port(info, 11)),
        "udp" => rule.destination_port = rule.destination_port.or_else(|| port(info, 8)),
        "mark" => rule.mark = mark(info),
        "conntrack" => rule.states = states(info),
        "comment" => rule.comment = text(info).map(str::to_owned),
        _ => {}
    }
}

/// The destination port, if the match asks for just one.
fn port(info: &[u8], inversions: usize) -> Option<u16> {
    let &[_, _, _, _, a, b, c, d] = info.first_chunk()?;
    ([a, b] == [c, d] && info.get(inversions)? & 2 == 0).then_some(u16::from_ne_bytes([a, b]))
}

fn mark(info: &[u8]) -> Option<u32> {
    let (value, rest) = info.split_first_chunk()?;
    let (mask, rest) = rest.split_first_chunk()?;
    (value == mask && *rest.first()? == 0).then_some(u32::from_ne_bytes(*value))
}

fn states(info: &[u8]) -> Option<u16> {
    let field = |at: usize| Some(u16::from_ne_bytes(*info.get(at..)?.first_chunk()?));
    let is_plain = field(CONNTRACK_FLAGS)? == BY_STATE && field(CONNTRACK_INVERSIONS)? == 0;
    field(CONNTRACK_STATES).filter(|_| is_plain)
}
