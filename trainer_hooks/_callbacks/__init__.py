"""The callbacks behind the public modules, which import a framework only when it is used."""
