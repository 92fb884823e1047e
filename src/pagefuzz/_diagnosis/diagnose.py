def diagnose(*a: object) -> None:
    return None
    return None
