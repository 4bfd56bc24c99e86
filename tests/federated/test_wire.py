"""Owners store digests of messages, so renaming a class or a field must not change the wire."""

from hushtorch.federated.remote import wire

FIELDS_BY_TAG = {
    "Layout": "name dtype shape",
    "Code": "name is_built_in settings",
    "Setup": "model layers frozen frozen_digest resting algorithm loss accuracy optimizer "
    "epochs batch_size minibatch seed privacy",
    "Names": "columns classes",
    "Enquiry": "data setup names is_resumed options frozen_digests",
    "Offer": "policy holders at_least has_test names schema has_own_schema budget lacks_frozen "
    "frame_bytes",
    "Train": "setup lr term method sent options",
    "Score": "setup lr split options",
    "Census": "is_private",
    "Apply": "plan",
    "Summing": "aggregators quorum places step",
    "Work": "data run round job summing receipt frozen names",
    "Form": "parts reported kind is_training",
    "Done": "form samples flops compressed has_outputs",
    "Options": "local compress metrics sends_outputs is_loss_given",
    "Terms": "owners at_least",
    "Order": "names is_moved plan",
    "Share": "token data question occasion summing form terms order basis history undefined",
    "Basis": "work model state rows at_least",
    "Private": "target rounds",
    "Sum": "owners summing roll_step seconds",
    "Roll": "heard",
    "Summed": "owners form withheld",
}


def test_tags_and_field_names_are_pinned():
    found = {
        message.__struct_config__.tag: " ".join(message.__struct_encode_fields__)
        for message in wire._Body.__subclasses__()
    }
    assert found == FIELDS_BY_TAG
