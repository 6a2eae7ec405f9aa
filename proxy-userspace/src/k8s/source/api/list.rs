//! Decodes a list as it arrives. An object that cannot be read is reported, and never
//! taken for deleted.

use std::fmt::Display;

use anyhow::{Context as _, Result};
use futures::AsyncBufRead;
use kube::core::response::StatusDetails;
use serde::{Deserialize, de::IgnoredAny};
use tracing::error;

use super::{
    protobuf::{self, Head, MAGIC, Schema},
    values::Values,
};
use crate::model::{Name, Object, Problems, cluster::Update};

/// What can be read of any object, and of a list.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Identity {
    pub name: Option<String>,
    pub namespace: Option<String>,
    pub resource_version: Option<String>,
}

/// An object that is not of the expected form: a bookmark, a failure, or one from a later version.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Stub {
    pub metadata: Identity,
    pub code: u16,
    pub message: String,
    pub details: Option<StatusDetails>,
}

impl Stub {
    /// Returns the object's name.
    pub fn report<O: Object>(&self, error: &impl Display) -> Name {
        let name = O::named(
            self.metadata.namespace.as_deref(),
            self.metadata.name.as_deref(),
        );
        error!("{} {name} cannot be read: {error}", O::KIND);
        name
    }
}

fn listed<T>(objects: Vec<(Name, T)>, unread: Vec<Name>) -> Update<T> {
    Update::ListedBut(objects.into_iter().collect(), unread)
}

/// Returns the objects and the list's version, and only if the list is whole.
pub async fn read_list<O: Object>(
    mut list: Values<impl AsyncBufRead + Unpin>,
) -> Result<(Update<O::Compact>, String)> {
    if let Some(schema) = protobuf::of(O::KIND)
        && list.ahead(MAGIC.len()).await? == MAGIC
    {
        return read_protobuf::<O>(list, schema).await;
    }
    let (mut objects, mut version) = (None, None);
    list.expect(b'{').await?;
    while list.has_more_before(b'}').await? {
        let field: String = list.next().await?;
        list.expect(b':').await?;
        match field.as_str() {
            "metadata" => version = list.next::<Identity>().await?.resource_version,
            "items" => objects = Some(read_items::<O>(&mut list).await?),
            _ => drop(list.next::<IgnoredAny>().await?),
        }
    }
    // Only a connection that has been read to its end is used again.
    list.has_ended().await?;
    objects.zip(version).context("the answer is no list")
}

async fn read_items<O: Object>(
    list: &mut Values<impl AsyncBufRead + Unpin>,
) -> Result<Update<O::Compact>> {
    let (mut objects, mut unread) = (Vec::new(), Vec::new());
    if !list.skip(b'[').await? {
        return list.next().await.map(|()| listed(objects, unread));
    }
    while list.has_more_before(b']').await? {
        match list.try_next::<O>().await? {
            Ok(object) => {
                let name = object.name();
                objects.extend(compact(&name, object).map(|compact| (name, compact)));
            }
            Err(error) => unread.push(list.next::<Stub>().await?.report::<O>(&error)),
        }
    }
    Ok(listed(objects, unread))
}

/// An envelope holds the list, which holds its metadata and then each object.
async fn read_protobuf<O: Object>(
    mut list: Values<impl AsyncBufRead + Unpin>,
    schema: Schema,
) -> Result<(Update<O::Compact>, String)> {
    const CONTENT: u64 = 2;
    const METADATA: u64 = 1;
    const ITEM: u64 = 2;
    list.take(MAGIC.len()).await?;
    let mut left = loop {
        match read_head(&mut list).await?.0 {
            head if head.number == CONTENT => break head.length,
            head => _ = list.take(head.length).await?,
        }
    };
    let (mut objects, mut unread, mut version) = (Vec::new(), Vec::new(), None);
    while left > 0 {
        let (head, head_length) = read_head(&mut list).await?;
        let bytes = list.take(head.length).await?;
        left = (left.checked_sub(head_length + bytes.len())).context("the answer is no list")?;
        match head.number {
            METADATA => {
                version = protobuf::decode::<Identity>(bytes, protobuf::OF_LIST)?.resource_version;
            }
            ITEM => match protobuf::decode::<O>(bytes, schema) {
                Ok(object) => {
                    let name = object.name();
                    objects.extend(compact(&name, object).map(|compact| (name, compact)));
                }
                Err(error) => {
                    let stub: Stub = protobuf::decode(bytes, protobuf::METADATA_ONLY)?;
                    unread.push(stub.report::<O>(&error));
                }
            },
            _ => {}
        }
    }
    // Only a connection that has been read to its end is used again.
    list.ahead(usize::MAX).await?;
    Ok((
        listed(objects, unread),
        version.context("the answer is no list")?,
    ))
}

/// Also returns the head's own length.
async fn read_head(list: &mut Values<impl AsyncBufRead + Unpin>) -> Result<(Head, usize)> {
    let all = list.ahead(Head::LONGEST).await?;
    let mut rest = all;
    let head = Head::take(&mut rest).context("the answer ends too early, or is no list")?;
    let length = all.len() - rest.len();
    list.take(length).await?;
    Ok((head, length))
}

pub fn compact<O: Object>(name: &Name, object: O) -> Option<O::Compact> {
    let mut problems = Problems::default();
    let compact = object.compact(&mut problems);
    for problem in problems.0 {
        error!("{} {name}: {problem}", O::KIND);
    }
    compact
}
