//! Encodes changes to one table as a batch, in an order that the kernel accepts.

use std::time::Duration;

use rtnetlink::packet_core::{NLM_F_APPEND, NLM_F_CREATE};

use super::{
    COUNTER_OBJECT, Chain, Changes, SUBSYSTEM, Set, Value, Verdict,
    attribute::{
        CHAIN_HOOK, CHAIN_NAME, CHAIN_TYPE, DATA_VALUE, ELEMENT_DATA, ELEMENT_KEY, ELEMENT_TIMEOUT,
        ELEMENTS, HOOK_NUMBER, HOOK_PRIORITY, LIST_ITEM, OBJECT_DATA, OBJECT_NAME, OBJECT_TYPE,
        RULE_CHAIN, RULE_EXPRESSIONS, SET_DATA_LENGTH, SET_DATA_TYPE, SET_FLAGS, SET_ID,
        SET_KEY_LENGTH, SET_KEY_TYPE, SET_NAME, SET_USER_DATA, TABLE, TABLE_FLAGS,
    },
    contents::ElementChanges,
    header,
    operation::{
        DELETE_CHAIN, DELETE_ELEMENTS, DELETE_RULE, DELETE_SET, DELETE_TABLE, NEW_CHAIN,
        NEW_ELEMENTS, NEW_OBJECT, NEW_RULE, NEW_SET, NEW_TABLE,
    },
    type_of,
};
use crate::linux::netlink::{Header, Writer};

/// A message's list of elements must stay below 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 256;

pub struct Transaction {
    table: &'static str,
    requests: Writer,
}

impl Transaction {
    const BEGIN: Header = Header::new(16, [0, 0, 0, SUBSYSTEM]);
    const END: Header = Header::new(17, [0, 0, 0, SUBSYSTEM]);

    pub(super) fn new(table: &'static str) -> Self {
        let mut requests = Writer::default();
        requests.message(Self::BEGIN, |_| {});
        Self { table, requests }
    }

    pub(super) fn finish(mut self) -> Writer {
        self.requests.message(Self::END, |_| {});
        self.requests
    }

    /// The kernel checks a batch that has no end like any other, and then undoes it.
    pub(super) fn leave_open(self) -> Writer {
        self.requests
    }

    /// Makes the table if it is missing, and wakes it if it is dormant.
    pub fn add_table(&mut self, is_owned: bool) {
        const OWNER: u32 = 1 << 1;
        self.add(NEW_TABLE, NLM_F_CREATE, |table| {
            table.be32(TABLE_FLAGS, if is_owned { OWNER } else { 0 });
        });
    }

    /// It need not exist.
    pub fn delete_table(&mut self) {
        self.add(NEW_TABLE, NLM_F_CREATE, |_| {});
        self.add(DELETE_TABLE, 0, |_| {});
    }

    /// What refers to an object goes before that, and comes after it.
    pub fn apply(&mut self, changes: &Changes<'_>) {
        for chain in changes.chains.iter().filter(|chain| chain.found.is_some()) {
            self.add(DELETE_RULE, 0, |rules| {
                _ = rules.text(RULE_CHAIN, chain.name);
            });
        }
        for ElementChanges { set, gone, .. } in &changes.elements {
            self.add_elements(DELETE_ELEMENTS, set, gone.iter(), |element, (key, _)| {
                write_key(element, key);
            });
        }
        for set in changes.sets.iter().filter(|set| set.found.is_some()) {
            self.add(DELETE_SET, 0, |request| {
                _ = request.text(SET_NAME, set.name);
            });
        }
        for chain in &changes.chains {
            let [found, wanted] = [chain.found, chain.wanted].map(|it| it.map(|it| it.base));
            if found.is_some() && found != wanted {
                self.add(DELETE_CHAIN, 0, |request| {
                    _ = request.text(CHAIN_NAME, chain.name);
                });
            }
            if let Some(new) = chain.wanted.filter(|_| found != wanted) {
                self.add_chain(chain.name, new);
            }
        }
        for name in &changes.new_counters {
            self.add(NEW_OBJECT, NLM_F_CREATE, |object| {
                object
                    .text(OBJECT_NAME, name)
                    .be32(OBJECT_TYPE, COUNTER_OBJECT)
                    .nest(OBJECT_DATA, |_| {});
            });
        }
        for (id, set) in (1..).zip(&changes.sets) {
            if let Some(new) = set.wanted {
                self.add_set(set.name, id, new);
            }
        }
        for chain in &changes.chains {
            for rule in chain.wanted.iter().flat_map(|new| &new.rules) {
                self.add(NEW_RULE, NLM_F_CREATE | NLM_F_APPEND, |request| {
                    request.text(RULE_CHAIN, chain.name);
                    request.nest(RULE_EXPRESSIONS, |list| list.raw(rule.bytes()));
                });
            }
        }
        for ElementChanges { set, new, .. } in &changes.elements {
            self.add_elements(NEW_ELEMENTS, set, new.iter(), |element, (key, value)| {
                write_key(element, key);
                match value {
                    Value::None => {}
                    Value::Data(data) => {
                        _ = element.nest(ELEMENT_DATA, |it| _ = it.put(DATA_VALUE, data));
                    }
                    Value::Goto(chain) => {
                        _ = element.nest(ELEMENT_DATA, |it| Verdict::Goto(chain).write(it));
                    }
                }
            });
        }
    }

    /// Adds keys to a dynamic set, each for its own time.
    pub fn add_expiring(&mut self, set: &str, keys: &[(Vec<u8>, Duration)]) {
        self.add_elements(NEW_ELEMENTS, set, keys.iter(), |element, (key, timeout)| {
            write_key(element, key);
            let millis = u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX);
            element.put(ELEMENT_TIMEOUT, millis.to_be_bytes());
        });
    }

    /// The same, for keys that may be there. Older kernels would keep their timeouts as they are.
    pub fn renew_expiring(&mut self, set: &str, keys: &[(Vec<u8>, Duration)]) {
        self.add_expiring(set, keys);
        self.add_elements(DELETE_ELEMENTS, set, keys.iter(), |element, (key, _)| {
            write_key(element, key);
        });
        self.add_expiring(set, keys);
    }

    fn add_chain(&mut self, name: &str, chain: &Chain) {
        self.add(NEW_CHAIN, NLM_F_CREATE, |request| {
            request.text(CHAIN_NAME, name);
            if let Some(base) = chain.base {
                request.text(CHAIN_TYPE, if base.is_nat { "nat" } else { "filter" });
                request.nest(CHAIN_HOOK, |hook| {
                    hook.be32(HOOK_NUMBER, base.hook)
                        .be32(HOOK_PRIORITY, base.priority.cast_unsigned());
                });
            }
        });
    }

    fn add_set(&mut self, name: &str, id: u32, set: &Set) {
        self.add(NEW_SET, NLM_F_CREATE, |request| {
            request
                .text(SET_NAME, name)
                .be32(SET_ID, id)
                .be32(SET_FLAGS, set.flags);
            request
                .be32(SET_KEY_TYPE, set.key.0)
                .be32(SET_KEY_LENGTH, set.key.1);
            if set.data.0 != 0 {
                request
                    .be32(SET_DATA_TYPE, set.data.0)
                    .be32(SET_DATA_LENGTH, set.data.1);
            }
            if let Some(note) = type_of::note(set) {
                request.put(SET_USER_DATA, note);
            }
        });
    }

    fn add_elements<T>(
        &mut self,
        operation: u8,
        set: &str,
        mut all: impl ExactSizeIterator<Item = T>,
        write: impl Fn(&mut Writer, T),
    ) {
        let flags = if operation == NEW_ELEMENTS {
            NLM_F_CREATE
        } else {
            0
        };
        while all.len() > 0 {
            self.add(operation, flags, |request| {
                request.text(SET_NAME, set).nest(ELEMENTS, |list| {
                    for one in all.by_ref().take(ELEMENTS_PER_MESSAGE) {
                        list.nest(LIST_ITEM, |element| write(element, one));
                    }
                });
            });
        }
    }

    fn add(&mut self, operation: u8, flags: u16, attributes: impl FnOnce(&mut Writer)) {
        self.requests
            .message(header(operation).with(flags), |request| {
                attributes(request.text(TABLE, self.table));
            });
    }
}

pub(super) fn write_key(element: &mut Writer, key: &[u8]) {
    element.nest(ELEMENT_KEY, |data| _ = data.put(DATA_VALUE, key));
}
