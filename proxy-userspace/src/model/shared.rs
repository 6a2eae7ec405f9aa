//! One copy of each text that thousands of objects repeat: the names of namespaces and nodes.

use std::{cell::RefCell, collections::HashSet, sync::Arc};

thread_local! {
    static TEXTS: RefCell<HashSet<Arc<str>>> = RefCell::default();
}

pub fn text(text: &str) -> Arc<str> {
    TEXTS.with_borrow_mut(|texts| {
        if let Some(known) = texts.get(text) {
            return known.clone();
        }
        // Before the set grows, it forgets the texts that nothing else holds.
        if texts.len() == texts.capacity() {
            texts.retain(|text| Arc::strong_count(text) > 1);
            texts.reserve(texts.len());
        }
        let new: Arc<str> = text.into();
        texts.insert(new.clone());
        new
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_are_shared_while_they_are_held_and_then_forgotten() {
        let held = text("node");
        for n in 0..10_000 {
            text(&n.to_string());
        }
        assert!(Arc::ptr_eq(&held, &text("node")));
        assert!(TEXTS.with_borrow(HashSet::capacity) < 100);
    }
}
