//! Reads the YAML and JSON files that people write, and knows the line of every field.

use std::{borrow::Cow, collections::BTreeMap, fmt, fs::File, io::Read as _, path::Path, thread};

use anyhow::{Context as _, Result, anyhow, ensure};
use encoding_rs::{Encoding, UTF_8};
use serde::{
    Deserialize,
    de::{self, DeserializeOwned},
};
use serde_json::Value;
use serde_saphyr::{Spanned, UserMessageFormatter};

use crate::input::Problem;

const MOST_BYTES: u64 = 16 << 20;
const DEEPEST_NESTING: usize = 64;
/// The parser recurses, with large frames, and must not depend on its caller's stack.
const STACK_BYTES: usize = DEEPEST_NESTING * (256 << 10);
/// What aliases may expand to, in parser events.
const MOST_REPLAYED: usize = 100_000;

/// One document of a file, or a part of one.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub struct Document(Spanned<Tree>);

#[derive(Clone)]
enum Tree {
    Scalar(Value),
    List(Vec<Document>),
    Map(BTreeMap<String, Document>),
}

/// The file's documents, less the empty ones. Errors do not name the file.
pub fn read(path: &Path) -> Result<Vec<Document>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MOST_BYTES + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MOST_BYTES,
        "larger than {} MiB",
        MOST_BYTES >> 20
    );
    parse(&decode(&bytes)?)
}

/// UTF-8, or UTF-16 with a byte-order mark, which is what `>` writes in Windows PowerShell.
fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
    text.with_context(|| {
        if encoding != UTF_8 {
            return "starts as UTF-16, but is not".to_owned();
        }
        let valid = &bytes[..Encoding::utf8_valid_up_to(bytes)];
        format!("line {}: not UTF-8", valid.split(|&it| it == b'\n').count())
    })
}

pub fn parse(text: &str) -> Result<Vec<Document>> {
    thread::scope(|scope| {
        let parser = thread::Builder::new().stack_size(STACK_BYTES);
        let parsed = parser.spawn_scoped(scope, || parse_here(text))?.join();
        parsed.unwrap_or_else(|_| Err(anyhow!("the YAML parser panicked")))
    })
}

fn parse_here(text: &str) -> Result<Vec<Document>> {
    let mut options = serde_saphyr::options! { with_snippet: false, strict_booleans: true };
    options.alias_limits.max_total_replayed_events = MOST_REPLAYED;
    if let Some(budget) = &mut options.budget {
        // The file's size bounds these.
        (budget.max_documents, budget.max_events, budget.max_nodes) =
            (usize::MAX, usize::MAX, usize::MAX);
        budget.max_depth = DEEPEST_NESTING;
    }
    let text = text.trim_start_matches('\u{feff}');
    let mut documents: Vec<Document> = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| anyhow!(error.render_with_formatter(&UserMessageFormatter)))?;
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

impl Document {
    pub fn line(&self) -> u64 {
        self.0.referenced.line()
    }

    fn is_null(&self) -> bool {
        matches!(self.0.value, Tree::Scalar(Value::Null))
    }

    /// A field of a map, or an item of a list by its number.
    pub fn get(&self, step: &str) -> Option<&Self> {
        match &self.0.value {
            Tree::Map(fields) => fields.get(step),
            Tree::List(items) => items.get(step.parse::<usize>().ok()?),
            Tree::Scalar(_) => None,
        }
    }

    pub fn text(&self, field: &str) -> Option<&str> {
        self.get(field)?.as_text()
    }

    pub fn as_text(&self) -> Option<&str> {
        match &self.0.value {
            Tree::Scalar(value) => value.as_str(),
            _ => None,
        }
    }

    pub fn fields(&self) -> impl Iterator<Item = (&String, &Self)> {
        let fields = match &self.0.value {
            Tree::Map(fields) => Some(fields),
            _ => None,
        };
        fields.into_iter().flatten()
    }

    pub fn items(&self) -> &[Self] {
        match &self.0.value {
            Tree::List(items) => items,
            _ => &[],
        }
    }

    /// The line of a field such as `spec.ports[0].port`, or of as much of that path as exists.
    pub fn line_of(&self, field: &str) -> u64 {
        let steps = field.split(['.', '[', ']']).filter(|step| !step.is_empty());
        let path = steps.scan(self, |at, step| {
            *at = at.get(step)?;
            Some(*at)
        });
        path.last().unwrap_or(self).line()
    }

    /// A null field counts as an absent one, as it does for the API server.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        serde_path_to_error::deserialize(self.to_value())
            .map_err(|error| Problem::new(error.path(), error.inner()))
    }

    pub fn to_value(&self) -> Value {
        match &self.0.value {
            Tree::Scalar(value) => value.clone(),
            Tree::List(items) => items.iter().map(Self::to_value).collect(),
            Tree::Map(fields) => {
                let present = fields.iter().filter(|(_, field)| !field.is_null());
                present
                    .map(|(name, field)| (name.clone(), field.to_value()))
                    .collect()
            }
        }
    }
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TreeVisitor)
    }
}

struct TreeVisitor;

macro_rules! visit_scalars {
    ($($method:ident($scalar:ty)),+) => {
        $(fn $method<E>(self, scalar: $scalar) -> Result<Tree, E> {
            Ok(Tree::Scalar(scalar.into()))
        })+
    };
}

impl<'de> de::Visitor<'de> for TreeVisitor {
    type Value = Tree;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a scalar, a list or a map")
    }

    visit_scalars!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_unit<E>(self) -> Result<Tree, E> {
        Ok(Tree::Scalar(Value::Null))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Tree, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(Tree::List)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, fields: A) -> Result<Tree, A::Error> {
        BTreeMap::deserialize(de::value::MapAccessDeserializer::new(fields)).map(Tree::Map)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn values(text: &str) -> Vec<Value> {
        parse(text)
            .unwrap()
            .iter()
            .map(Document::to_value)
            .collect()
    }

    #[test]
    fn the_way_a_file_was_saved_makes_no_difference() {
        let clean = "kind: Service\nspec:\n  ports: [80]\n";
        let utf16: Vec<_> = format!("\u{feff}{clean}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for saved in [
            clean.replace('\n', "\r\n"),
            format!("\u{feff}{clean}"),
            format!("---\n# none\n---\n{clean}status: null # none\n---\n"),
            "{\n\t\"kind\": \"Service\",\n\t\"spec\": {\"ports\": [80]}\n}".to_owned(),
            decode(&utf16).unwrap().into_owned(),
        ] {
            assert_eq!(values(&saved), values(clean), "{saved:?}");
        }
    }

    #[test]
    fn a_field_is_found_on_its_line() {
        let documents =
            parse("a: 1\n---\nspec:\n  ports:\n  - port: 1\n  - name: b\n    port: x\n").unwrap();
        assert_eq!(documents[1].line_of("spec.ports[1].port"), 7);
        assert_eq!(documents[1].line_of("spec.ports[1].absent"), 6);
    }

    #[test]
    fn alias_bombs_and_deep_nesting_are_refused() {
        let level = |n: u32| format!("l{n}: &l{n} [{}]\n", format!("*l{},", n - 1).repeat(9));
        let bomb = "l0: &l0 [a]\n".to_owned() + &(1..12).map(level).collect::<String>();
        let deep = "[".repeat(DEEPEST_NESTING + 1) + &"]".repeat(DEEPEST_NESTING + 1);
        for text in [bomb, deep] {
            let error = parse(&text).err().unwrap().to_string();
            assert!(error.contains("line"), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn json_reads_back_as_itself(fields: BTreeMap<String, (String, i64, bool)>) {
            let value = serde_json::to_value(fields)?;
            prop_assert_eq!(values(&value.to_string()), [value]);
        }
    }
}
