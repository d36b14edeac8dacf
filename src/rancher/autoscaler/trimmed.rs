//! Keeps a decoded request small. Unchecked, two bytes on the wire can take a hundred in memory.

use bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType};
use prost::{DecodeError, Message};

use super::messages::{DeleteNodesRequest, NodeRef};
use crate::rancher::machine::NODE_ANNOTATION;

/// Twice as many as Kubernetes supports in a cluster.
pub const MAX_NODES: usize = 10_000;

pub trait Trim {
    fn trim(&mut self);
}

impl Trim for NodeRef {
    fn trim(&mut self) {
        self.annotations.retain(|key, _| key == NODE_ANNOTATION);
    }
}

impl Trim for DeleteNodesRequest {
    /// The one too many shows that the limit was passed.
    fn trim(&mut self) {
        self.nodes.truncate(MAX_NODES + 1);
    }
}

/// A message that is trimmed after each field that it reads.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trimmed<M>(pub M);

impl<M: Message + Trim> Message for Trimmed<M> {
    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        self.0.merge_field(tag, wire_type, buffer, context)?;
        self.0.trim();
        Ok(())
    }

    fn encode_raw(&self, buffer: &mut impl BufMut) {
        self.0.encode_raw(buffer);
    }

    fn encoded_len(&self) -> usize {
        self.0.encoded_len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_needed_is_kept() {
        let annotations = ["a", NODE_ANNOTATION, "z"].map(|key| (key.into(), "m".into())).into();
        let mut nodes = vec![Trimmed(NodeRef { annotations, ..NodeRef::default() })];
        nodes.resize(2 * MAX_NODES, Trimmed::default());
        let sent = DeleteNodesRequest { nodes, id: "p".into() }.encode_to_vec();
        let Trimmed(DeleteNodesRequest { nodes, id }) = Trimmed::decode(&sent[..]).unwrap();
        assert_eq!((nodes.len(), id.as_str()), (MAX_NODES + 1, "p"));
        assert_eq!(nodes[0].0.annotations.keys().collect::<Vec<_>>(), [NODE_ANNOTATION]);
    }
}
