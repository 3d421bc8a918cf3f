"""Operations on files, on any filesystem."""
