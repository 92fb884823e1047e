"""The releases that a ledger's entry names."""

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from pagefuzz._errors import BadField, UsageError


def versions_in(text: str, key: str = "versions") -> SpecifierSet:
    """Pre-releases count."""
    try:
        return SpecifierSet(text, prereleases=True)
    except InvalidSpecifier:
        cause = f"{text!r} is not a range such as '>=2.7,<2.9' or '==2.8.3'"
        raise BadField(f"{key}: {cause}") from None


def version_of(subject: str, version: str | None, entry: str) -> Version:
    try:
        return Version(version or "")
    except InvalidVersion:
        raise UsageError(
            f"ledger entry {entry!r} names versions, but the `version` of {subject} "
            f"is {version!r}, which is not a version number"
        ) from None
